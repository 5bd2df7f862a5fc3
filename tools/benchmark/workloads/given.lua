-- Counts the words of a made-up text, builds trees, and simulates a bank.
local seed = 1
local function random(limit)
  seed = (seed * 1103515245 + 12345) % 2147483648
  return seed // 65536 % limit + 1
end

local lines = {}
for i = 1, 1500 do
  local words = {}
  for j = 1, 10 do words[j] = string.char(96 + random(26), 96 + random(9)):rep(random(2)) end
  lines[#lines + 1] = ("%d: %s"):format(i, table.concat(words, " "))
end
local counts, order = {}, {}
for _, line in ipairs(lines) do
  for word in line:gmatch("%a+") do counts[word] = (counts[word] or 0) + 1 end
end
for word in pairs(counts) do table.insert(order, word) end
table.sort(order, function(a, b) return counts[a] > counts[b] or counts[a] == counts[b] and a < b end)
print(order[1] .. " " .. counts[order[1]], (lines[9]:upper():gsub("%s", "_")):sub(1, 20))

local function tree(depth) return depth == 0 and {} or {tree(depth - 1), tree(depth - 1)} end
local function count(node) return 1 + (node[1] and count(node[1]) + count(node[2]) or 0) end
local nodes = 0
for _ = 1, 20 do nodes = nodes + count(tree(9)) end

local Account = {}
Account.__index = Account
function Account.new(name) return setmetatable({name = name, balance = 0.0}, Account) end
function Account:pay(amount) self.balance = self.balance * 1.0001 + math.sqrt(amount) end
local accounts = {}
for i = 1, 100 do accounts[i] = Account.new("holder " .. i) end
for _ = 1, 40000 do accounts[random(100)]:pay(random(500)) end
print(nodes, math.floor(accounts[7].balance))
