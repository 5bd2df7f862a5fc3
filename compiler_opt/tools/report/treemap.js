// Names only ever go into textContent and title, so they stay text.
for (const holder of document.querySelectorAll(".treemap")) {
  const trees = JSON.parse(holder.querySelector("script").textContent);
  const [search, trail, frame, found] = ["[type=search]", "nav", ".frame", ".found"].map(s => holder.querySelector(s));
  const isDifference = "difference" in holder.dataset, leaves = [];
  const bytes = count => count.toLocaleString("en-US");
  const words = node => bytes(node.size) + (isDifference ? ` (${node.change > 0 ? "+" : ""}${bytes(node.change)})` : "");
  const element = (tag, parent, text = "") => Object.assign(parent.appendChild(document.createElement(tag)), {textContent: text});
  let root = trees.flash, shown = root, hues = 0;

  function mark(node, wanted, isAbove) {
    const isMatch = isAbove || node !== root && node.name.toLowerCase().includes(wanted);
    node.matched = 0;
    for (const part of node.parts) {
      part.parent = node;
      node.matched += mark(part, wanted, isMatch);
    }
    if (!node.parts.length && isMatch) {
      node.matched = node.size;
      leaves.push(node);
    }
    return node.matched;
  }

  // Boxes are drawn inside boxes for as long as there is room, so the first view shows names.
  function drawParts(node, parent, width, height, hue, depth = 0) {
    node.parts.forEach(part => {
      const [left, top, dx, dy] = part.box, [w, h] = [width * dx / 100, height * dy / 100];
      if (w * h < 4) return;
      const own = hue ?? (210 + 47 * (hues++)) % 360, isOpen = part.parts.length && w > 50 && h > 44;
      const tile = element(depth ? "span" : "button", parent);
      const colour = !isDifference ? `${own} 55%` : part.change ? `${part.change > 0 ? 5 : 140} 55%` : "210 10%";
      tile.className = part.matched ? "tile" : "tile faded";
      tile.style.cssText = `left:${left}%;top:${top}%;width:${dx}%;height:${dy}%;background:hsl(${colour} ${part.parts.length ? 72 + 4 * (depth % 3) : 89}%)`;
      tile.title = `${part.name}: ${words(part)} bytes`;
      const isUpright = !isOpen && w > 16 && w < 60 && h > 1.5 * w;
      if (w > 34 && h > 16 || isUpright) element("span", tile, `${part.name} ${words(part)}`).className = isUpright ? "label upright" : "label";
      if (!depth) tile.addEventListener("click", () => part.parts.length ? draw(part) : found.replaceChildren(tile.title));
      // The parts of a box that fills much of the frame get colours of their own.
      const shared = part.size > shown.size / 4 && part.parts.some(each => each.parts.length) ? undefined : own;
      if (isOpen) drawParts(part, Object.assign(element("span", tile), {className: "inner"}), w - 6, h - 21, shared, depth + 1);
    });
  }

  function draw(node) {
    shown = node;
    hues = 0;
    frame.replaceChildren();
    trail.replaceChildren();
    drawParts(node, frame, frame.clientWidth, frame.clientHeight);
    const path = [];
    for (let each = node; each; each = each.parent) path.unshift(each);
    for (const each of path) element("button", trail, each.name).addEventListener("click", () => draw(each));
    element("small", trail, `${words(node)} bytes`);
  }

  function find() {
    const wanted = search.value.trim().toLowerCase();
    leaves.length = 0;
    mark(root, wanted, false);
    found.replaceChildren();
    if (wanted) {
      element("p", found, `Matches: ${bytes(leaves.length)}, with ${bytes(root.matched)} bytes.`);
      for (const leaf of leaves.sort((a, b) => b.size - a.size).slice(0, 8)) {
        element("button", found, `${words(leaf)}  ${leaf.name}, in ${leaf.parent.name}`).addEventListener("click", () => draw(leaf.parent));
      }
    }
    draw(shown);
  }

  holder.querySelector("select").addEventListener("change", event => {
    shown = root = trees[event.target.value];
    find();
  });
  search.addEventListener("input", find);
  addEventListener("resize", () => draw(shown));
  find();
}
