for (const heading of document.querySelectorAll(".sortable th")) {
  heading.querySelector("button").addEventListener("click", () => {
    const column = heading.cellIndex, body = heading.closest("table").tBodies[0];
    const was = heading.getAttribute("aria-sort");
    const sign = was ? (was === "ascending" ? -1 : 1) : (column ? -1 : 1);
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = Array.from(body.rows, row => {
      const text = row.cells[column].textContent;
      return [column ? Number(text.replaceAll(",", "")) : text, row];
    });
    rows.sort(([a], [b]) => sign * ((a > b) - (a < b)));
    body.replaceChildren();
    for (const [, row] of rows) body.appendChild(row);
  });
}
