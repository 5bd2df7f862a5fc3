// Names only ever go into textContent and title, so they stay text.
for (const holder of document.querySelectorAll(".treemap")) {
  const root = JSON.parse(holder.querySelector("script").textContent);
  const [search, trail, frame, found] = ["input", "nav", ".frame", ".found"].map(s => holder.querySelector(s));
  const isDifference = "difference" in holder.dataset, leaves = [];
  const bytes = count => count.toLocaleString("en-US");
  const words = node => bytes(node.size) + (isDifference ? ` (${node.change > 0 ? "+" : ""}${bytes(node.change)})` : "");
  const element = (tag, parent, text = "") => Object.assign(parent.appendChild(document.createElement(tag)), {textContent: text});
  let shown = root;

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

  function drawParts(node, parent, width, height, hue) {
    node.parts.forEach((part, at) => {
      const [left, top, dx, dy] = part.box, [w, h] = [width * dx / 100, height * dy / 100];
      if (w * h < 4) return;
      const isOuter = hue === undefined, own = isOuter ? (210 + 47 * at) % 360 : hue;
      const tile = element(isOuter ? "button" : "span", parent);
      const colour = !isDifference ? `${own} 55%` : part.change ? `${part.change > 0 ? 5 : 140} 55%` : "210 10%";
      tile.className = part.matched ? "tile" : "tile faded";
      tile.style.cssText = `left:${left}%;top:${top}%;width:${dx}%;height:${dy}%;background:hsl(${colour} ${isOuter ? 76 : 87}%)`;
      tile.title = `${part.name}: ${words(part)} bytes`;
      if (w > 34 && h > 16) element("span", tile, `${part.name} ${words(part)}`).className = "label";
      if (!isOuter) return;
      tile.addEventListener("click", () => part.parts.length ? draw(part) : found.replaceChildren(tile.title));
      if (w > 50 && h > 44) drawParts(part, Object.assign(element("span", tile), {className: "inner"}), w, h - 18, own);
    });
  }

  function draw(node) {
    shown = node;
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

  search.addEventListener("input", find);
  addEventListener("resize", () => draw(shown));
  find();
}
