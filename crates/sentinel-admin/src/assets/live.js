// Live regions: parts of a page that poll the API and render again when their data changes.
import { h, setChildren, setChildrenKeepingFocus } from "./dom.js";
import { capitalizeText } from "./format.js";
/** @import {Child} from "./types.js" */

/** The period of the polling timer, and the default refresh interval of a region. */
export const POLL_INTERVAL_MS = 2000;

/** @type {Set<Pick<LiveRegion<unknown>, "element" | "isDue" | "refresh">>} */
const regions = new Set();

/**
 * Creates an element that loads its data now and reloads it every `intervalMs` while it is in the document.
 * @template T
 * @param {() => Promise<T>} loadData
 * @param {(data: T) => Child} renderData Called for the first result, and then only when the data changes.
 * @param {number} [intervalMs] `Infinity` disables polling.
 * @returns {HTMLElement}
 */
export function createLiveRegion(loadData, renderData, intervalMs = POLL_INTERVAL_MS) {
  const region = new LiveRegion(loadData, renderData, intervalMs);
  regions.add(region);
  region.refresh();
  return region.element;
}

/**
 * Starts a refresh of each region whose interval has elapsed.
 * @returns {void}
 */
export function refreshDueRegions() {
  removeDetachedRegions();
  for (const region of regions) {
    if (region.isDue()) region.refresh();
  }
}

/**
 * Refreshes every region, whether or not it is due.
 * @returns {Promise<void>}
 */
export async function refreshAllRegions() {
  removeDetachedRegions();
  await Promise.all([...regions].map((region) => region.refresh()));
}

/**
 * Unregisters the regions that are no longer in the document.
 * @returns {void}
 */
function removeDetachedRegions() {
  for (const region of regions) {
    if (!region.element.isConnected) regions.delete(region);
  }
}

/**
 * An element and the state of its polling.
 * @template T
 */
class LiveRegion {
  element = h("div.live", { "aria-busy": "true" });
  #loadData;
  #renderData;
  #intervalMs;
  /** The data that is currently rendered, as JSON. It is empty until the first successful load. */
  #renderedJson = "";
  #latestRequestId = 0;
  /** When the latest request completed, or `Infinity` while it is in flight. */
  #completedAt = 0;

  /**
   * @param {() => Promise<T>} loadData
   * @param {(data: T) => Child} renderData
   * @param {number} intervalMs
   */
  constructor(loadData, renderData, intervalMs) {
    this.#loadData = loadData;
    this.#renderData = renderData;
    this.#intervalMs = intervalMs;
  }

  /**
   * Returns whether the interval has elapsed, rounded to the nearest timer tick, and polling is not suspended.
   * @returns {boolean}
   */
  isDue() {
    const elapsedMs = Date.now() - this.#completedAt;
    return elapsedMs > this.#intervalMs - POLL_INTERVAL_MS / 2 && !isPollingSuspended(this.element);
  }

  /**
   * Loads the data and renders the result.
   * @returns {Promise<void>}
   */
  async refresh() {
    const requestId = ++this.#latestRequestId;
    this.#completedAt = Infinity;
    const [result] = await Promise.allSettled([this.#loadData()]);
    // A response that was requested before a user action must not overwrite the result of that action.
    if (requestId !== this.#latestRequestId) return;

    this.#completedAt = Date.now();
    this.element.removeAttribute("aria-busy");
    if (result.status === "fulfilled") {
      this.#showData(result.value);
    } else {
      this.#showError(result.reason);
    }
  }

  /**
   * Renders `data` unless it is already rendered.
   * @param {T} data
   * @returns {void}
   */
  #showData(data) {
    this.element.classList.remove("stale");
    const json = JSON.stringify(data);
    if (json === this.#renderedJson) return;
    this.#renderedJson = json;
    setChildrenKeepingFocus(this.element, this.#renderData(data));
  }

  /**
   * Marks the rendered data as stale, or shows `error` if no data has loaded yet.
   * @param {Error} error
   * @returns {void}
   */
  #showError(error) {
    if (this.#renderedJson) {
      this.element.classList.add("stale");
    } else {
      setChildren(this.element, h("p.notice.error", { role: "alert" }, capitalizeText(error.message), "."));
    }
  }
}

/**
 * Returns whether the user is typing or selecting text in `element`, or the browser tab is hidden. The sidebar keeps
 * polling in a hidden tab, because it updates the tab's title.
 * @param {HTMLElement} element
 * @returns {boolean}
 */
function isPollingSuspended(element) {
  if (document.hidden) return element.closest("main") !== null;
  const selection = getSelection();
  const hasSelectedText = selection?.type === "Range" && element.contains(selection.anchorNode);
  const hasFocusedInput = document.hasFocus() && element.querySelector("input:focus") !== null;
  return hasSelectedText || hasFocusedInput;
}
