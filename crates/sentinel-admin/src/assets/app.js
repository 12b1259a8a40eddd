// The entry point: signs the user in and renders the page that the URL fragment names.
import { hasSession, signIn } from "./api.js";
import { setChildren } from "./dom.js";
import { Layout } from "./layout.js";
import { POLL_INTERVAL_MS, refreshDueRegions } from "./live.js";
import { renderActivityPage } from "./pages/activity.js";
import { renderApprovalsPage } from "./pages/approvals.js";
import { renderHostPage } from "./pages/host.js";
import { renderMandatesPage } from "./pages/mandates.js";
import { renderOverviewPage } from "./pages/overview.js";
import { renderPaymentPage } from "./pages/payment.js";
import { renderPaymentsPage, renderUndeliveredPage } from "./pages/payments.js";
import { renderPlansPage } from "./pages/plans.js";
import { renderPolicyPage } from "./pages/policy.js";
import { renderScoresPage } from "./pages/scores.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { parsePageUrl } from "./urls.js";
/** @import {Child, Route} from "./types.js" */

const DEFAULT_PAGE = "overview";

/** @type {Record<string, (route: Route) => Child>} */
const PAGE_RENDERERS = {
  overview: renderOverviewPage,
  activity: renderActivityPage,
  approvals: renderApprovalsPage,
  payments: (route) => (route.segments[0] ? renderPaymentPage(route.segments[0]) : renderPaymentsPage(route)),
  undelivered: renderUndeliveredPage,
  scores: (route) => (route.segments[0] ? renderHostPage(route.segments[0]) : renderScoresPage(route)),
  mandates: renderMandatesPage,
  policy: renderPolicyPage,
  plans: renderPlansPage,
};

/**
 * The mounted layout, or null while the user is signed out.
 * @type {Layout | null}
 */
let layout = null;

addEventListener("hashchange", handleNavigation);
setInterval(refreshDueRegions, POLL_INTERVAL_MS);
handleNavigation();

/**
 * Renders the page for the current URL, or the sign-in page if there is no session.
 * @returns {Promise<void>}
 */
async function handleNavigation() {
  const ticket = location.hash.match(/^#ticket=(\w+)$/)?.[1];
  const isTicketRejected = ticket !== undefined && !(await redeemTicket(ticket));
  if (!hasSession()) {
    showSignInPage(isTicketRejected);
    return;
  }

  const { pageName: requestedName, route } = parsePageUrl(location.hash);
  const pageName = Object.hasOwn(PAGE_RENDERERS, requestedName) ? requestedName : DEFAULT_PAGE;
  layout ??= new Layout();
  layout.showPage(pageName, PAGE_RENDERERS[pageName](route));
}

/**
 * Removes `ticket` from the URL and exchanges it for a session.
 * @param {string} ticket The single-use ticket of a sign-in link.
 * @returns {Promise<boolean>} Whether the server accepted the ticket.
 */
async function redeemTicket(ticket) {
  history.replaceState(null, "", `#/${DEFAULT_PAGE}`);
  try {
    await signIn(ticket);
    return true;
  } catch {
    return false;
  }
}

/**
 * Replaces the layout with the sign-in page.
 * @param {boolean} isTicketRejected Whether to report that the sign-in link is invalid.
 * @returns {void}
 */
function showSignInPage(isTicketRejected) {
  // Every in-flight request reports the same expired session. Rendering again would clear a partly typed token.
  const isAlreadyShown = layout === null && document.querySelector("main") !== null;
  if (isTicketRejected || !isAlreadyShown) {
    setChildren(document.body, renderSignInPage(handleNavigation, isTicketRejected));
  }
  layout = null;
}
