// Progressive enhancement: every page and form works without this script.

const REFRESH_INTERVAL_MS = 2000;
/** With the interval, this marks the live page as stale within 5 seconds. */
const REFRESH_TIMEOUT_MS = 2500;
/** After this long, a form whose navigation was cancelled can be submitted again. */
const SUBMIT_TIMEOUT_MS = 15000;
const SCROLL_STORAGE_KEY = "carom_scroll";

/**
 * Shows a short message, which screen readers announce.
 * @param {string} text
 */
function showToast(text) {
  const toast = document.querySelector(".toast");
  if (!toast) return;
  toast.textContent = text;
  for (const animation of toast.getAnimations()) {
    animation.currentTime = 0;
    animation.play();
  }
}

/** @param {string} text */
async function copyToClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain http, the Clipboard API is unavailable, so fall back to execCommand.
    /** @param {ClipboardEvent} event */
    const setClipboardText = (event) => {
      event.clipboardData?.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", setClipboardText, { once: true });
    if (!document.execCommand("copy")) return showToast("The browser would not copy it.");
  }
  showToast("Copied.");
}

/**
 * Replaces the content of `container` with that of the element with the same id in `response`.
 * If there is none, uses the main content of the fetched page. Also updates field errors.
 * @param {HTMLElement} container
 * @param {Response} response
 */
async function replaceContent(container, response) {
  if (response.redirected) return location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const replacement = page.getElementById(container.id) ?? page.querySelector("main") ?? page.body;
  for (const fieldError of document.querySelectorAll(".field-error")) {
    fieldError.textContent = page.getElementById(fieldError.id)?.textContent ?? "";
  }
  container.replaceChildren(...replacement.childNodes);
}

/** @param {Node | null} excludedNode */
function closeMenus(excludedNode) {
  for (const menu of document.querySelectorAll("details.menu[open]")) {
    if (menu.contains(excludedNode)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary")?.focus();
    menu.removeAttribute("open");
  }
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof Element)) return;
  closeMenus(event.target);
  const text = event.target.closest("[data-copy]")?.getAttribute("data-copy");
  if (text) void copyToClipboard(text);
  if (event.target.closest("[data-back]") && history.length > 1) {
    event.preventDefault();
    history.back();
  }
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLInputElement && target.files)) return;
  const { maxBytes, command } = target.dataset;
  const isTooLarge = (target.files[0]?.size ?? 0) > Number(maxBytes);
  const hint = command ? ` Use ${command} for it.` : "";
  target.setCustomValidity(isTooLarge ? `This file is too large.${hint}` : "");
  target.reportValidity();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return closeMenus(null);
  const isTyping = document.activeElement?.matches("input, textarea, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const field = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (field instanceof HTMLInputElement) {
    event.preventDefault();
    field.select();
    field.focus();
  }
});

/**
 * Submits an upload with fetch, so that the file stays selected after a dry run.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} resultElement
 */
function enableBackgroundImport(form, resultElement) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    const body = new FormData(form, event.submitter);
    form.ariaBusy = "true";
    const columnPicker = [...resultElement.querySelectorAll("#columns")];
    resultElement.textContent = "Reading the file…";
    try {
      await replaceContent(resultElement, await fetch(form.action, { method: "POST", body }));
    } catch {
      resultElement.replaceChildren(await describeUploadFailure(body.get("file")), ...columnPicker);
    }
    form.ariaBusy = null;
  });
  // The chosen columns belong to the previous file.
  form.querySelector("[type=file]")?.addEventListener("change", () => {
    if (resultElement.querySelector("#columns")) resultElement.replaceChildren();
  });
}

/**
 * A browser cannot read, and so does not send, a file that changed after it was chosen.
 * @param {FormDataEntryValue | null} file
 */
async function describeUploadFailure(file) {
  try {
    if (file instanceof File) await file.arrayBuffer();
    return "No response arrived, so the file may have been processed. Sending it again is safe.";
  } catch {
    return "The file was not sent, because it has changed or moved. Choose it again.";
  }
}

/** Makes the field names and headings of the rules match their order on the page. */
function renumberRules() {
  document.querySelectorAll(".rule").forEach((rule, index) => {
    for (const field of rule.querySelectorAll("input")) field.name = field.name.replace(/\d+/, String(index));
    if (rule.nextElementSibling) rule.querySelector("summary")?.replaceChildren(`Rule ${index + 1}`);
  });
}

/**
 * Keeps a blank rule after the last rule, and a blank target after each rule's last target.
 * @param {Element} ruleList
 */
function enableRuleEditing(ruleList) {
  const blankRule = ruleList.querySelector(".rule:last-child")?.cloneNode(true);
  ruleList.addEventListener("input", ({ target }) => {
    if (!(target instanceof Element)) return;
    const row = target.closest(".rule-targets .inline:last-child");
    if (row) {
      const nextRow = /** @type {Element} */ (row.cloneNode(true));
      for (const field of nextRow.querySelectorAll("input")) {
        field.name = field.name.replace(/\d+$/, (index) => String(Number(index) + 1));
        field.value = "";
      }
      row.after(nextRow);
    }
    if (blankRule && target.closest(".rule:last-child")) ruleList.append(blankRule.cloneNode(true));
    renumberRules();
  });
  ruleList.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLElement && target.dataset.move)) return;
    const rule = target.closest(".rule");
    const isUp = target.dataset.move === "up";
    const neighbor = isUp ? rule?.previousElementSibling : rule?.nextElementSibling;
    if (!neighbor?.matches(".rule:not(:last-child)")) return;
    // Moving the neighbor keeps the focus on the button.
    rule?.insertAdjacentElement(isUp ? "afterend" : "beforebegin", neighbor);
    renumberRules();
  });
}

/**
 * Suggests the viewer's tags in `field`. They are loaded on its first focus.
 * @param {HTMLInputElement} field
 */
function enableTagSuggestions(field) {
  const list = document.body.appendChild(document.createElement("datalist"));
  list.id = `${field.name}-suggestions`;
  field.setAttribute("list", list.id);
  /** @type {string[]} */
  let tags = [];
  const updateOptions = () => {
    // In a list of tags, a suggestion replaces only the last one.
    const prefix = field.name === "tags" ? (/^.*,\s*/.exec(field.value)?.[0] ?? "") : "";
    list.replaceChildren(...tags.map((tag) => new Option("", prefix + tag)));
  };
  const loadTags = async () => {
    const response = await fetch("/admin/tags");
    if (response.ok && !response.redirected) tags = await response.json();
    updateOptions();
  };
  field.addEventListener("focus", loadTags, { once: true });
  field.addEventListener("input", updateOptions);
}

// Ignores a second submission while the first is pending, and saves the scroll position for an
// action that returns to this page.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || !(form instanceof HTMLFormElement) || form.method !== "post") return;
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  const resetForm = () => (form.ariaBusy = null);
  setTimeout(resetForm, SUBMIT_TIMEOUT_MS);
  addEventListener("pagehide", resetForm, { once: true });
  if (form.elements.namedItem("back")) {
    sessionStorage.setItem(SCROLL_STORAGE_KEY, JSON.stringify({ path: location.pathname, top: scrollY }));
  }
});

/**
 * Copies a UTM parameter to its field whenever the parameter changes in `urlInput`.
 * @param {HTMLInputElement} urlInput
 */
function syncUtmFields(urlInput) {
  const parseQuery = () => new URLSearchParams(/^[^?#]*\?([^#]*)/.exec(urlInput.value)?.[1]);
  let previousQuery = parseQuery();
  urlInput.addEventListener("input", () => {
    const query = parseQuery();
    for (const field of document.querySelectorAll('input[name^="utm_"]')) {
      if (!(field instanceof HTMLInputElement)) continue;
      const value = query.get(field.name);
      if (value !== previousQuery.get(field.name)) field.value = value ?? "";
    }
    previousQuery = query;
  });
}

/** @param {HTMLElement} liveElement */
async function refreshLivePage(liveElement) {
  if (!document.hidden && document.querySelector("#refresh:checked")) {
    try {
      const signal = AbortSignal.timeout(REFRESH_TIMEOUT_MS);
      await replaceContent(liveElement, await fetch(location.href, { signal }));
      liveElement.classList.remove("stale");
    } catch {
      liveElement.classList.add("stale");
      document.getElementById("live-error")?.replaceChildren("The node does not respond. These figures are stale.");
    }
  }
  setTimeout(refreshLivePage, REFRESH_INTERVAL_MS, liveElement);
}

const importForm = document.getElementById("import");
const resultElement = document.getElementById("import-result");
const liveElement = document.getElementById("live");
if (importForm instanceof HTMLFormElement && resultElement) {
  enableBackgroundImport(importForm, resultElement);
}
if (liveElement) setTimeout(refreshLivePage, REFRESH_INTERVAL_MS, liveElement);

const urlInput = document.querySelector('.editor input[name="url"]');
if (urlInput instanceof HTMLInputElement) syncUtmFields(urlInput);

const ruleList = document.querySelector(".rules");
if (ruleList) enableRuleEditing(ruleList);

for (const field of document.querySelectorAll('input[name="tag"], input[name="tags"]')) {
  if (field instanceof HTMLInputElement && field.type === "text") enableTagSuggestions(field);
}

const countryNames = new Intl.DisplayNames("en", { type: "region" });
for (const name of document.querySelectorAll('[aria-label="Countries"] span')) {
  const code = name.textContent?.trim() ?? "";
  if (/^[A-Z]{2}$/.test(code)) name.textContent = countryNames.of(code) ?? code;
}

if (location.pathname.startsWith("/admin")) {
  const timeZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  document.cookie = `carom_zone=${timeZone}; Path=/admin; Max-Age=31536000; SameSite=Lax${location.protocol === "https:" ? "; Secure" : ""}`;
  const savedScroll = JSON.parse(sessionStorage.getItem(SCROLL_STORAGE_KEY) ?? "null");
  sessionStorage.removeItem(SCROLL_STORAGE_KEY);
  if (savedScroll?.path === location.pathname) scrollTo(0, savedScroll.top);
}

// After this, a reload repeats neither a success message nor a form submission.
const url = new URL(location.href);
url.searchParams.delete("done");
history.replaceState(null, "", url);
