// Swaps in a fresh page without losing the reader's place, and keeps the last one when the job has gone.
const toggled = new Map();
document.addEventListener("click", (event) => {
  const details = event.target.closest("summary")?.parentElement;
  if (details) toggled.set(details.dataset.name, !details.open);
});

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(10000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const details of fresh.querySelectorAll("details")) {
      details.open = toggled.get(details.dataset.name) ?? details.open;
    }
    if (getSelection().isCollapsed) document.querySelector("main").replaceWith(fresh.querySelector("main"));
    document.title = fresh.title;
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
}

(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 3000));
    if (!document.hidden) await refresh();
  }
})();
