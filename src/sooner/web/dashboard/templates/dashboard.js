// Every page works without this script. It keeps pages live, says how old they are, stops a
// double click from acting twice, pauses without leaving the page, and carries long searches on.
const REFRESH_MS = 2000;
const STALE_MS = 10000; // above the refresh interval plus the age of the server's cache
const SETTLE_MS = 700; // longer than a double click
const PAGE_ROWS = 50;
const $ = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

// Resolves to one of the dashboard's own pages, or rejects with a sentence for the reader.
async function load(url, options = {}) {
  let response, text;
  try {
    response = await fetch(url, { ...options, signal: AbortSignal.timeout(15000) });
    text = await response.text();
  } catch {
    throw new Error("The dashboard's server is not answering.");
  }
  if (response.status === 401) location.reload();
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!$("#content[data-page]", page)) {
    throw new Error(`A proxy answers ${response.status} in place of the dashboard's server.`);
  }
  if (!response.ok) throw new Error(`${$("#content h1", page).textContent}.`);
  return page;
}

// A button that has just come under the pointer must not take a click meant for another.
function settle(within) {
  for (const button of all(".act button:enabled", within)) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), SETTLE_MS);
  }
}

const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;

// Changing only what differs keeps focus, scrolling, open details and a click that is under way.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.attributes) return (old.nodeValue = fresh.nodeValue);
  const readers = ["open", "disabled"];
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !readers.includes(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (!readers.includes(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let match = next;
    while (match && child.attributes && keyOf(match) !== keyOf(child)) match = match.nextSibling;
    if (!match || keyOf(match) !== keyOf(child)) {
      old.insertBefore(child, next);
      continue;
    }
    while (next !== match) (next = next.nextSibling).previousSibling.remove();
    next = match.nextSibling;
    patch(match, child);
  }
  while (next?.nextSibling) next.nextSibling.remove();
  next?.remove();
}

function update(content, page) {
  const top = (form) => Math.round(form.getBoundingClientRect().top + scrollY);
  const places = new Map(all(".act", content).map((form) => [form, top(form)]));
  const focused = document.activeElement;
  const [href, key] = [focused.getAttribute("href"), focused.form?.dataset.key];
  patch(content, $("#content", page));
  document.title = page.title;
  if (!focused.isConnected) {
    const same = (each) => (href ? each.getAttribute("href") === href : key && each.form?.dataset.key === key);
    (all("a, button", content).find(same) ?? $("main")).focus({ preventScroll: true });
  }
  for (const form of all(".act", content)) {
    if (places.get(form) !== top(form) && !form.matches(":focus-within")) settle(form);
  }
}

function spellAge(ms) {
  const seconds = Math.round(ms / 1000);
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

// "Live" is worked out from the age of what is shown, so no stall can leave it standing.
async function keepFresh(content, button, banner) {
  const live = "live" in content.dataset;
  const readAt = (asked) => asked - 1000 * content.dataset.age;
  let shownAt = readAt(Date.now());
  let frozen = false;
  let failure = "";
  const selecting = () => !getSelection().isCollapsed && getSelection().containsNode(content, true);

  function show() {
    const age = Date.now() - shownAt;
    const stale = live && (Boolean(failure) || age > STALE_MS);
    const held = frozen ? "You froze it." : selecting() ? "It does not update while text is selected." : "";
    const [text, tone] = !live ? [`Read ${spellAge(age)} ago`, age > 60000 ? "warn" : "muted"]
      : failure || (stale && !held) ? ["Not live", "bad"]
      : held ? ["Frozen", "warn"] : ["Live", "good"];
    if (button.textContent !== text) button.textContent = text;
    Object.assign(button, { className: tone, hidden: false });
    content.classList.toggle("stale", stale);
    banner.hidden = !stale;
    banner.textContent = stale ? `This page is ${spellAge(age)} old. ${failure || held || "Waiting for the server."}` : "";
  }

  button.title = live ? "Stop or start updating this page" : "Read it again";
  button.onclick = () => (live ? ((frozen = !frozen), show()) : location.reload());
  for (const event of ["selectionchange", "visibilitychange"]) document.addEventListener(event, show);
  setInterval(show, 500);
  show();
  while (live) {
    await sleep(REFRESH_MS);
    if (frozen || document.hidden) continue;
    try {
      const asked = Date.now();
      const page = await load(location.href);
      failure = "";
      if (!frozen && !selecting()) {
        update(content, page);
        shownAt = readAt(asked);
        if (!("live" in content.dataset)) return location.reload();
      }
    } catch (error) {
      failure = error.message;
    }
    show();
  }
}

// The page that says that the store is away gives way to the real one once it is back.
async function awaitRecovery() {
  do await sleep(REFRESH_MS);
  while (!(await load(location.href).catch(() => false)));
  location.reload();
}

// The server searches for a bounded time, and says where to go on from.
async function keepSearching() {
  for (let more; (more = $("[data-searching]")) && all("tbody tr").length < PAGE_ROWS; ) {
    more.textContent = "Searching older jobs…";
    try {
      const page = await load(more.dataset.searching);
      $("tbody").append(...all("tbody tr", page));
      $("#more").replaceWith($("#more", page));
    } catch (error) {
      return (more.textContent = `${error.message} Search older jobs`);
    }
  }
  if ($("#more .empty")) ($("tbody tr") ? $("#more") : $("table")?.closest(".card"))?.remove();
}

// A pause or a resume updates the page in place, so it keeps its focus, and stays if that fails.
async function actInPlace(form) {
  $("#refusal")?.remove();
  try {
    const body = new URLSearchParams(new FormData(form));
    update(content, await load(form.getAttribute("action"), { method: "POST", body }));
  } catch (error) {
    const textContent = `${error.message} "${$("button", form).textContent}" may not have taken effect.`;
    const notice = { id: "refusal", className: "notice partly", role: "alert", textContent };
    notice.onclick = (event) => event.target.remove();
    $("header").append(Object.assign(document.createElement("p"), notice));
  }
  setTimeout(() => (submitted = false), SETTLE_MS);
}

let submitted = false;
addEventListener("pageshow", () => (submitted = false));
addEventListener("submit", (event) => {
  if (!event.target.matches(".act")) return;
  if (submitted) return event.preventDefault();
  submitted = true;
  setTimeout(() => (submitted = false), 15000); // in case the reader stops the request
  if (!event.target.matches("[data-in-place]")) return;
  event.preventDefault();
  actInPlace(event.target);
});
addEventListener("change", (event) => event.target.matches("select") && event.target.form.submit());
addEventListener("keydown", (event) => {
  const search = $("[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});

const content = $("#content");
const url = new URL(location);
if (url.searchParams.has("did") || content.dataset.page === "confirm") settle(content);
url.searchParams.delete("did");
if (url.href !== location.href) history.replaceState(null, "", url);
$(".states [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
if ("age" in content.dataset) keepFresh(content, $("#live"), $("#stale"));
if ($("[data-recovers]")) awaitRecovery();
keepSearching();
