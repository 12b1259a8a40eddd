// The sign-in page, which exchanges the admin token for a session.
import { signIn } from "../api.js";
import { renderBrand, renderCard } from "../components.js";
import { h, setChildren } from "../dom.js";
import { capitalizeText } from "../format.js";
import { renderForm, renderInputField } from "../forms.js";

/**
 * Renders the sign-in page and sets the document's title.
 * @param {() => void} onSignedIn Called after the session is stored.
 * @param {boolean} isTicketRejected Whether the user opened a sign-in link that the server rejected.
 * @returns {HTMLElement}
 */
export function renderSignInPage(onSignedIn, isTicketRejected) {
  document.title = "Sign in · Sentinel";

  const errorNotice = h(
    "p.notice.error",
    { role: "alert" },
    isTicketRejected && "That link has been used or has expired.",
  );
  const form = renderForm(
    ({ token }) =>
      signIn(token).then(onSignedIn, (error) => setChildren(errorNotice, capitalizeText(error.message), ".")),
    renderInputField("Admin token", "token", { type: "password", required: true, autofocus: true }),
    h("button.primary", "Sign in"),
  );
  const explanation = h(
    "p.muted",
    "The dashboard can approve payments, so it requires the admin token, even on your own machine.",
  );
  const tokenHint = h(
    "p.muted",
    "It is the file ",
    h("code", "admin.token"),
    " in sentinel's home. Or run ",
    h("code", "sentinel ui --open"),
    " in a terminal, which signs you in.",
  );
  return h("main.sign-in", renderCard(renderBrand(), h("h1", "Sign in"), explanation, form, errorNotice, tokenHint));
}
