-- Finds paths in a maze, multiplies matrices, and serialises records.
local size, walls = 90, {}
for i = 1, size * size do walls[i] = i * 2654435761 % 97 < 22 end
local function distance(from)
  local steps, queue, head = {[from] = 0}, {from}, 1
  while queue[head] do
    local at = queue[head]
    for _, to in ipairs {at - 1, at + 1, at - size, at + size} do
      if walls[to] == false and not steps[to] then
        steps[to], queue[#queue + 1] = steps[at] + 1, to
      end
    end
    head = head + 1
  end
  return steps[queue[#queue]]
end
print(distance(50), distance(4000), distance(8000))

local function matrix(n, value)
  local rows = {}
  for i = 1, n do
    rows[i] = {}
    for j = 1, n do rows[i][j] = value(i, j) end
  end
  return rows
end
local a = matrix(55, function(i, j) return (i - j) / (i + j) end)
local square = matrix(55, function(i, j)
  local sum = 0
  for k = 1, 55 do sum = sum + a[i][k] * a[k][j] end
  return sum
end)

local function serialise(value)
  if type(value) ~= "table" then return tostring(value) end
  local parts = {}
  for i = 1, #value do parts[i] = serialise(value[i]) end
  return "[" .. table.concat(parts, ",") .. "]"
end
local length = 0
for i = 1, 4000 do length = length + serialise({i, {"x" .. i % 7, true}, {{i // 3}}}):find("%]$") end
print(("%.3f"):format(square[3][5]), length)
