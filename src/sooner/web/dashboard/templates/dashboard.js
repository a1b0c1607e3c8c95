// Every page works without this script. It keeps pages live and carries long searches on.
const REFRESH_MS = 2000;
const PAGE_ROWS = 50;
const $ = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

async function load(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(15000) });
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.status === 404 ? "Gone" : "Store is away");
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Changing only what differs keeps focus, scrolling and a click that is under way.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeName === "FORM" || !old.attributes) {
    return old.replaceWith(fresh);
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  olds.forEach((child, at) => (freshes[at] ? patch(child, freshes[at]) : child.remove()));
  old.append(...freshes.slice(olds.length));
}

async function keepLive(region, button) {
  let on = true;
  const show = (text, tone) => Object.assign(button, { textContent: text, className: tone, hidden: false });
  const showState = () => (on ? show("Live", "good") : show("Frozen", "muted"));
  button.onclick = () => ((on = !on), showState());
  showState();
  for (;;) {
    await new Promise((wake) => setTimeout(wake, REFRESH_MS));
    if (!on || document.hidden || !getSelection().isCollapsed) continue;
    try {
      const page = await load(location.href);
      if (on) patch(region, $("[data-live]", page));
      showState();
    } catch (error) {
      show(error.name === "Error" ? error.message : "Offline", "bad");
    }
  }
}

// The server searches for a bounded time, and says where to go on from.
async function keepSearching() {
  for (let more; (more = $("[data-searching]")) && all("tbody tr").length < PAGE_ROWS; ) {
    more.textContent = "Searching older jobs…";
    const page = await load(more.href).finally(() => (more.textContent = "Search older jobs"));
    $("tbody").append(...all("tbody tr", page));
    $("#more").replaceWith($("#more", page));
  }
  if ($("#more .empty")) ($("tbody tr") ? $("#more") : $("table")?.closest(".card"))?.remove();
}

addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
addEventListener("change", (event) => event.target.matches("select") && event.target.form.submit());
addEventListener("keydown", (event) => {
  const search = $("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});

if ($(".notice")) {
  const url = new URL(location);
  for (const once of ["did", "count"]) url.searchParams.delete(once);
  history.replaceState(null, "", url);
}
$(".search + .chips [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
if ($("[data-live]")) keepLive($("[data-live]"), $("#live"));
keepSearching();
