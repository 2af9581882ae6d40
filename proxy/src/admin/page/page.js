// Keeps the page up to date in place, and sends its forms with the token.
//
// The proxy writes all of the markup. This fetches it again and changes only what differs, so the
// focus, the selection, the scroll and whatever is being typed all stay as they are.
"use strict";

/** The milliseconds between updates, before a search, and for an answer. */
const PERIOD = 2000;
const TYPING = 200;
const PATIENCE = 15000;
/** How long a message stays. */
const NEWS = 8000;
const TOKEN = "bartizan-token";

let timer = 0;
let newsTimer = 0;
/** The number of the last request. The answer to an earlier one is of no use. */
let latest = 0;
/** The address that the page shows. */
let shown = location.pathname + location.search;

/** @returns {string | null} */
function token() {
  return sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);
}

/** @returns {void} */
function forgetToken() {
  sessionStorage.removeItem(TOKEN);
  localStorage.removeItem(TOKEN);
}

/**
 * @param {string} text
 * @returns {void}
 */
function say(text) {
  const news = document.getElementById("news");
  if (news && news.textContent !== text) news.textContent = text;
  clearTimeout(newsTimer);
  newsTimer = setTimeout(() => news?.replaceChildren(), NEWS);
}

/**
 * @param {string} path
 * @param {object} [body] What to post.
 * @returns {Promise<Response>}
 */
function ask(path, body) {
  const secret = token();
  return fetch(location.origin + path, {
    method: body ? "POST" : "GET",
    body: body ? JSON.stringify(body) : null,
    headers: secret === null ? {} : { Authorization: `Bearer ${secret}` },
    signal: AbortSignal.timeout(PATIENCE),
  });
}

/**
 * @param {Node} node
 * @returns {boolean}
 */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/**
 * @param {Node} node
 * @returns {string}
 */
function idOf(node) {
  return node instanceof Element ? node.id : "";
}

/**
 * Makes `old` like `fresh`, which is of the same kind.
 * @param {Node} old
 * @param {Node} fresh
 * @returns {void}
 */
function morph(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    // Changing the text would end its selection.
    if (old.nodeValue !== fresh.nodeValue && !isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }

  const spare = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const place = spare.findIndex((it) => it.nodeName === child.nodeName && idOf(it) === idOf(child));
    const [kept] = place < 0 ? [] : spare.splice(place, 1);
    if (kept) morph(kept, child);
    return kept ?? child;
  });
  spare.forEach((child) => child.remove());

  // A node that is moved loses the focus and the selection. So the others move around such a one.
  let next = old.firstChild;
  for (const child of children) {
    const stays = child.parentNode === old && (child.contains(document.activeElement) || isSelected(child));
    while (stays && next && next !== child) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (child === next) next = next.nextSibling;
    else old.insertBefore(child, next);
  }
}

/**
 * Shows what the proxy now has at the address, and plans the next update.
 * @param {boolean} [isNavigation] The fields are to follow the address too.
 * @returns {Promise<void>}
 */
async function update(isNavigation = false) {
  clearTimeout(timer);
  const number = ++latest;
  const address = location.pathname + location.search;
  const classes = document.documentElement.classList;
  let isSignedIn = true;
  try {
    const response = await ask(address);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    const [page, freshPage] = [document, fresh].map((it) => it.getElementById("page"));
    if (number !== latest) return;
    if (!page || !freshPage || response.status === 429) throw new Error(response.statusText);
    isSignedIn = response.status !== 401;
    if (!isSignedIn && token() !== null) {
      forgetToken();
      say("The proxy does not accept that token.");
    } else if (classes.contains("stale")) {
      say("The proxy answers again.");
    }
    classes.remove("stale", "loading");

    const isElsewhere = new URL(shown, location.origin).pathname !== location.pathname;
    if (isElsewhere || document.title !== fresh.title) {
      page.replaceWith(freshPage);
      scrollTo(0, 0);
      (document.getElementById("token") ?? document.querySelector("h1"))?.focus();
    } else {
      morph(page, freshPage);
      if (isNavigation) document.querySelector("form")?.reset();
    }
    document.title = fresh.title;
    shown = address;
  } catch {
    if (number !== latest) return;
    classes.replace("loading", "stale");
    classes.add("stale");
    say("The proxy does not answer. This page is out of date.");
  }
  if (isSignedIn) timer = setTimeout(() => document.hidden || update(), PERIOD);
}

/**
 * @param {HTMLFormElement} form
 * @param {number} delay
 * @returns {void}
 */
function search(form, delay) {
  const query = new URLSearchParams();
  new FormData(form).forEach((value, key) => value === "" || query.append(key, String(value)));
  history.replaceState(null, "", `/${query.size ? "?" : ""}${query}`);
  clearTimeout(timer);
  latest++;
  timer = setTimeout(update, delay);
}

/**
 * @param {HTMLFormElement} form
 * @returns {void}
 */
function signIn(form) {
  const [field, remember] = form.querySelectorAll("input");
  const secret = field?.value.trim() ?? "";
  const storage = remember?.checked ? localStorage : sessionStorage;
  form.reset();
  // No header can hold any other character.
  if (!/^[!-~]+$/.test(secret)) return say("A token is one word of plain letters and digits.");
  say("");
  storage.setItem(TOKEN, secret);
  update();
}

/**
 * @param {HTMLFormElement} form
 * @param {string} path
 * @returns {Promise<void>}
 */
async function order(form, path) {
  if (form.inert) return;
  const fields = new FormData(form);
  form.inert = true;
  try {
    const response = await ask(path, { reason: fields.get("reason"), restart: fields.has("restart") });
    /** @type {{name?: string, state?: string, error?: string}} */
    const answer = await response.json();
    say(response.ok ? `Done: ${answer.name} is ${answer.state}.` : `The proxy says: ${answer.error}.`);
  } catch {
    say("The proxy did not answer. The events show whether it took the order.");
  }
  form.inert = false;
  await update();
  document.querySelector("h1")?.focus();
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement)) return;
  event.preventDefault();
  if (form.id === "sign-in") signIn(form);
  else if (form.dataset.order) order(form, form.dataset.order);
  else search(form, 0);
});

addEventListener("input", ({ target }) => {
  const form = target instanceof Element ? target.closest("form") : null;
  if (form?.id === "filter") search(form, TYPING);
});

addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target : null;
  const link = target?.closest("a");
  if (target?.id === "sign-out") {
    forgetToken();
    update();
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    if (link.ariaDisabled) return;
    history.pushState(null, "", link.href);
    update(true);
  }
});

addEventListener("popstate", () => update(true));
addEventListener("visibilitychange", () => document.hidden || update());
addEventListener("DOMContentLoaded", () => update());

// `bartizan run` prints a link that has the token in its fragment.
const given = /^#token=([!-~]+)$/.exec(location.hash)?.[1];
if (given) {
  sessionStorage.setItem(TOKEN, given);
  history.replaceState(null, "", shown);
}
// The browser's own request has no token, so what it has been sent is the form to sign in.
if (token() !== null) document.documentElement.classList.add("loading");
