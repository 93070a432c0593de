document.querySelectorAll(".sortable th").forEach((heading) => {
  const table = heading.closest("table");
  const sort = () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    table.querySelectorAll("th").forEach((other) => other.removeAttribute("aria-sort"));
    heading.ariaSort = sign === 1 ? "ascending" : "descending";
    const text = (row) => row.cells[heading.cellIndex].textContent.replace(/^-$/, "");
    const number = (row) => parseFloat(text(row).replaceAll(",", ""));
    const order = heading.classList.contains("number")
      ? (one, other) => number(one) - number(other)
      : (one, other) => text(one).localeCompare(text(other));
    // Rows without a value go last, whichever way the rest are sorted.
    const rows = [...table.tBodies[0].rows].sort((one, other) => !text(one) - !text(other) || sign * order(one, other));
    table.tBodies[0].append(...rows);
  };
  heading.tabIndex = 0;
  heading.addEventListener("click", sort);
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sort());
});
