// The layout that surrounds every page: the sidebar, the pause button and the global notices.
import { createActionHandler, toastContainer } from "./actions.js";
import { getJson, postJson, signOut } from "./api.js";
import { renderBrand } from "./components.js";
import { h, setChildren, setChildrenKeepingFocus } from "./dom.js";
import { capitalizeText } from "./format.js";
import { renderIcon } from "./icons.js";
import { createLiveRegion } from "./live.js";
import { buildPageUrl } from "./urls.js";
/** @import {Child, Status} from "./types.js" */

/** @typedef {{status: Status} | {errorMessage: string}} StatusResult */

/** The pages, in the order of their links in the sidebar. */
const PAGE_NAMES = /** @type {const} */ ([
  "overview",
  "activity",
  "approvals",
  "payments",
  "undelivered",
  "scores",
  "mandates",
  "policy",
  "plans",
]);
const THEME_STORAGE_KEY = "sentinel-theme";

// The stored theme is applied on load, so that it covers the sign-in page too. An empty value follows the system.
document.documentElement.dataset.theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";

/** The elements that persist across navigations while the user is signed in. */
export class Layout {
  #pendingCount = h("span.pending-count");
  #notices = h("div.notices", { role: "status" });
  #main = h("main", { tabindex: -1 });
  #navigationLinks = PAGE_NAMES.map((name) =>
    h(
      "a",
      { href: buildPageUrl([name]) },
      renderIcon(name),
      capitalizeText(name),
      name === "approvals" && this.#pendingCount,
    ),
  );
  /** The name of the current page, which is empty until the first page is shown. */
  #pageName = "";
  /** The current URL fragment without its query. */
  #pagePath = "";

  /** Replaces the document's body with the layout and starts polling the status. */
  constructor() {
    const pauseControl = createLiveRegion(fetchStatus, (result) => this.#applyStatus(result));
    setChildren(
      document.body,
      h("button.skip-link", { click: () => this.#main.focus() }, "Skip to the page"),
      renderSidebar(this.#navigationLinks, pauseControl),
      h("div.content", this.#notices, this.#main),
      toastContainer,
    );
  }

  /**
   * Shows `content` as the page `pageName`, and updates the sidebar, title, focus and scroll position.
   * @param {string} pageName
   * @param {Child} content
   * @returns {void}
   */
  showPage(pageName, content) {
    const [pagePath] = location.hash.split("?");
    const isFirstPage = this.#pageName === "";
    const isSamePage = pageName === this.#pageName && pagePath === this.#pagePath;
    this.#pageName = pageName;
    this.#pagePath = pagePath;
    this.#highlightCurrentLink();
    this.#updateTitle();

    // Switching tabs within a page keeps the focus. The minimum height keeps the scroll position while the tab loads.
    const isTabSwitch = isSamePage && document.activeElement?.closest(".tabs");
    this.#main.style.minHeight = isTabSwitch ? `${Math.min(this.#main.offsetHeight, scrollY + innerHeight)}px` : "";
    setChildrenKeepingFocus(this.#main, content);
    if (isTabSwitch) return;

    if (!isFirstPage) this.#main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  /**
   * Updates the notices, the pending approval count and the title from `result`.
   * @param {StatusResult} result
   * @returns {HTMLElement} The pause button for that status.
   */
  #applyStatus(result) {
    if ("errorMessage" in result) {
      setChildren(this.#notices, renderConnectionNotice(result.errorMessage));
      return renderPauseButton(false);
    }
    const { status } = result;
    setChildren(this.#notices, renderStatusNotices(status));
    setChildren(this.#pendingCount, status.spend.pending_approvals || null);
    this.#updateTitle();
    return renderPauseButton(status.spend.paused);
  }

  /**
   * Marks the current page's link, and scrolls it into view when the navigation is a horizontal bar.
   * @returns {void}
   */
  #highlightCurrentLink() {
    const currentLink = this.#navigationLinks[PAGE_NAMES.findIndex((name) => name === this.#pageName)];
    for (const link of this.#navigationLinks) {
      link.ariaCurrent = link === currentLink ? "page" : null;
    }
    currentLink.parentElement?.scrollTo({ left: currentLink.offsetLeft - innerWidth / 3 });
  }

  /**
   * Sets the document's title to the page name, preceded by the count of pending approvals.
   * @returns {void}
   */
  #updateTitle() {
    const countText = this.#pendingCount.textContent;
    const prefix = countText ? `(${countText}) ` : "";
    document.title = `${prefix}${capitalizeText(this.#pageName)} · Sentinel`;
  }
}

/**
 * Fetches the status. A failure is returned as a value, because the layout renders it as a notice.
 * @returns {Promise<StatusResult>}
 */
async function fetchStatus() {
  try {
    return { status: await getJson("status") };
  } catch (error) {
    return { errorMessage: /** @type {Error} */ (error).message };
  }
}

/**
 * Renders the sidebar, with the navigation above the global controls.
 * @param {HTMLElement[]} navigationLinks
 * @param {HTMLElement} pauseControl
 * @returns {HTMLElement}
 */
function renderSidebar(navigationLinks, pauseControl) {
  const themeButton = h(
    "button.subtle",
    { click: toggleTheme, "aria-label": "Switch between light and dark" },
    renderIcon("theme"),
    h("span", "Theme"),
  );
  const signOutButton = h(
    "button.subtle",
    { click: signOut, "aria-label": "Sign out" },
    renderIcon("signOut"),
    h("span", "Sign out"),
  );
  return h(
    "aside.sidebar",
    renderBrand(),
    h("nav", { "aria-label": "Pages" }, navigationLinks),
    h("div.controls", pauseControl, themeButton, signOutButton),
  );
}

/**
 * Renders the button that pauses payments, or resumes them if `isPaused`.
 * @param {boolean} isPaused
 * @returns {HTMLElement}
 */
function renderPauseButton(isPaused) {
  const action = isPaused ? "resume" : "pause";
  const label = capitalizeText(action);
  const handleClick = createActionHandler(async () => {
    await postJson(action);
    return isPaused ? "Payments are resumed." : "Payments are paused, from the next one on.";
  });
  return h(
    isPaused ? "button.pause.primary" : "button.pause",
    { name: "pause", click: handleClick, "aria-label": `${label} payments` },
    renderIcon(action),
    label,
    h("span", "payments"),
  );
}

/**
 * Renders the notice that the status request failed with `errorMessage`.
 * @param {string} errorMessage
 * @returns {HTMLElement}
 */
function renderConnectionNotice(errorMessage) {
  return h("p.notice.error", h("strong", "Not up to date. "), capitalizeText(errorMessage), ". Trying again…");
}

/**
 * Renders a notice for each condition in `status` that affects every page.
 * @param {Status} status
 * @returns {Child}
 */
function renderStatusNotices({ demo: isDemo, policy_fault: policyError, spend }) {
  return [
    spend.paused &&
      h(
        "p.notice.warning",
        h("strong", "Payments are paused. "),
        "Every payment is refused. Free traffic is still forwarded.",
      ),
    spend.mode === "monitor" &&
      h("p.notice.warning", h("strong", "Monitor mode. "), "Payments are recorded, and no budget is enforced."),
    policyError &&
      h(
        "p.notice.error",
        h("strong", "The policy file does not load, "),
        "so the limits shown do not come from it. ",
        policyError,
      ),
    isDemo && h("p.notice.info", h("strong", "Demo. "), "The history is sample data, and no real money moves."),
  ];
}

/**
 * Switches between the light and dark themes. Choosing the system's theme clears the stored override.
 * @returns {void}
 */
function toggleTheme() {
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const currentTheme = dataset.theme || systemTheme;
  const nextTheme = currentTheme === "dark" ? "light" : "dark";
  dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem(THEME_STORAGE_KEY, dataset.theme);
}
