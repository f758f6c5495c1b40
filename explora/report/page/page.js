// Filters and paginates the incorrect predictions. Without JavaScript, the page lists them all.
const section = document.getElementById("failures");
const filterBar = section?.querySelector(".filter");
if (filterBar) {
  const INITIAL_ROW_COUNT = 10;
  const PAGE_SIZE = 50;
  const searchInput = filterBar.querySelector("input");
  const tagSelect = filterBar.querySelector("select"); // null if no prediction has a tag
  const countOutput = filterBar.querySelector("output");
  const moreButton = section.querySelector("button");
  const rows = [...section.querySelectorAll(".failure")].map((element) => ({
    element,
    text: element.textContent.toLowerCase(),
    tags: JSON.parse(element.dataset.tags),
  }));
  let rowLimit;
  const showRows = (newLimit) => {
    rowLimit = newLimit;
    const searchText = searchInput.value.trim().toLowerCase();
    const selectedTag = tagSelect?.value;
    let matchCount = 0;
    for (const { element, text, tags } of rows) {
      const isMatch = text.includes(searchText) && (!selectedTag || tags.includes(selectedTag));
      if (isMatch) matchCount += 1;
      element.hidden = !isMatch || matchCount > rowLimit;
    }
    countOutput.value = `${Math.min(matchCount, rowLimit)} shown of ${matchCount}`;
    moreButton.hidden = matchCount <= rowLimit;
  };
  filterBar.addEventListener("input", () => showRows(INITIAL_ROW_COUNT));
  moreButton.addEventListener("click", () => showRows(rowLimit + PAGE_SIZE));
  filterBar.hidden = false;
  showRows(INITIAL_ROW_COUNT);
}
