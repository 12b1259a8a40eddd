// Runs user actions and reports their results in toasts.
import { h, setChildren } from "./dom.js";
import { capitalizeText } from "./format.js";
import { renderIcon } from "./icons.js";
import { refreshAllRegions } from "./live.js";

const TOAST_DURATION_MS = 6000;

/** The element that holds the current toast. The layout adds it to the document. */
export const toastContainer = h("div.toasts", { role: "status" });

/**
 * Creates an event listener that runs `action`, shows its result in a toast, and refreshes every live region.
 * The listener ignores events until all of that has finished.
 * @param {() => Promise<string>} action Resolves to the success message.
 * @returns {(event: Event) => Promise<void>}
 */
export function createActionHandler(action) {
  let isRunning = false;
  return async (event) => {
    event.preventDefault();
    // The second click of a double click could hit another button that has moved under the pointer.
    const isRepeatedClick = event instanceof MouseEvent && event.detail > 1;
    if (isRunning || isRepeatedClick) return;

    const control = /** @type {HTMLElement} */ (event.currentTarget);
    isRunning = true;
    control.ariaBusy = "true";

    try {
      showToast("success", await action());
    } catch (error) {
      showToast("error", `${capitalizeText(/** @type {Error} */ (error).message)}.`);
    }
    await refreshAllRegions();

    isRunning = false;
    control.ariaBusy = "false";
  };
}

/**
 * Shows `message` for `TOAST_DURATION_MS`, replacing any current toast.
 * @param {"success" | "error"} tone
 * @param {string} message
 * @returns {void}
 */
function showToast(tone, message) {
  const toast = h(`p.toast.${tone}`, renderIcon(tone), message);
  setChildren(toastContainer, toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}
