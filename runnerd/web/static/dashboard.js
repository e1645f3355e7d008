// Keeps the page up to date, and shows confirmations in a dialog. The pages work without this.
"use strict";

const UPDATE_EVERY = 2000; // milliseconds
const UPDATE_TIMEOUT = 15000;
const ORDER_TIMEOUT = 130000; // the daemon has two minutes for an order

const page = document.getElementById("page");
const offline = document.getElementById("offline");
const dialog = document.querySelector("dialog");

/** Fetch a page of the dashboard. Returns null if it has not changed. Throws if there is none. */
async function load(url, timeout, options = {}) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(timeout) });
  if (response.status === 204) return null;
  const text = await response.text();
  if (!response.headers.get("Content-Type")?.startsWith("text/html")) throw new Error(text);
  return new DOMParser().parseFromString(text, "text/html");
}

// Updating

/** Make `node` like `fresh`. Nodes that stay keep their focus, their selection and their place. */
function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  } else if (!node.matches("form")) { // a form has what the reader has typed or chosen
    if (node.matches("details")) fresh.toggleAttribute("open", node.open);
    patchAttributes(node, fresh);
    patchChildren(node, fresh);
  }
}

function patchAttributes(node, fresh) {
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
}

/** A child is matched by its id or, if it has none, with the next child of the same type. */
function patchChildren(node, fresh) {
  const keyOf = (child) => child.id || child.nodeName;
  const unmatched = new Map();
  for (const child of node.childNodes) {
    if (!unmatched.has(keyOf(child))) unmatched.set(keyOf(child), []);
    unmatched.get(keyOf(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((freshChild) => {
    const child = unmatched.get(keyOf(freshChild))?.shift();
    if (child) patch(child, freshChild);
    return child ?? freshChild;
  });
  for (const child of [...unmatched.values()].flat()) child.remove();
  // Moving an element would lose its focus, so the whitespace around it is moved instead.
  let place = node.firstChild;
  for (const child of wanted) {
    if (child.parentNode === node && child.nodeType === Node.ELEMENT_NODE) {
      while (place !== child && place.nodeType !== Node.ELEMENT_NODE) place = place.nextSibling;
    }
    if (child === place) place = place.nextSibling;
    else node.insertBefore(child, place);
  }
}

async function update() {
  const headers = { "X-Seen-View": page.dataset.view };
  try {
    const fresh = await load(location.href, UPDATE_TIMEOUT, { headers });
    offline.hidden = true;
    if (fresh) {
      const focused = document.activeElement;
      patch(page, fresh.getElementById("page"));
      if (focused !== document.activeElement) focused.focus({ preventScroll: true });
      document.title = fresh.title;
    }
  } catch {
    offline.textContent =
      "This page no longer updates. Check that runnerd web and your ssh -L are still running. " +
      "After a restart of runnerd web, open the new URL that it has printed.";
    offline.hidden = false;
  }
}

async function keepUpdating() {
  const isSelecting = !getSelection().isCollapsed && page.contains(getSelection().anchorNode);
  if (!document.hidden && !isSelecting) await update();
  setTimeout(keepUpdating, UPDATE_EVERY);
}

// Orders

/** Show the question or the answer that this request leads to. */
async function showInDialog(url, options) {
  let question;
  try {
    question = (await load(url, ORDER_TIMEOUT, options)).querySelector(".question");
  } catch (error) {
    question = document.createElement("section");
    question.className = "card question";
    question.innerHTML = '<h1>That did not work</h1><p></p><a class="button" href="" data-close="Close"></a>';
    question.querySelector("p").textContent = error.message;
  }
  question.querySelector("h1").id = "dialog-title";
  const close = question.querySelector("[data-close]");
  if (close) close.textContent = close.dataset.close;
  dialog.replaceChildren(question);
  if (!dialog.open) dialog.showModal();
  (question.querySelector("input[name=note]") ?? close)?.focus();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-order], dialog [data-close]");
  if (!link) return;
  event.preventDefault();
  if (dialog.contains(link)) dialog.close();
  else showInDialog(link.href);
});

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  form.querySelector("button").disabled = true;
  const body = new URLSearchParams(new FormData(form));
  await showInDialog(form.getAttribute("action"), { method: "POST", body });
  await update();
});

// The cookie has the token by now, so take it out of the address bar and the history.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  if (address.pathname === "/") address.pathname = document.body.dataset.home;
  history.replaceState(null, "", address);
}
// An order's own page would lose its answer if it were loaded again.
if (!address.pathname.startsWith(`${document.body.dataset.home}orders/`)) {
  setTimeout(keepUpdating, UPDATE_EVERY);
}
