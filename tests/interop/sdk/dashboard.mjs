// Usage: ADMIN_TOKEN=... node dashboard.mjs ADDRESS SCENARIO [ARGUMENT...]
// Signs in to the dashboard in the Chromium on PATH, runs a scenario, and prints its report as JSON. Exits with status 1
// on any page error, console error, dialog or request to another origin.
// If ASSETS is set to crates/sentinel-admin/src/assets, scripts, styles and images are served from that directory, so
// that an edit needs no rebuild.
import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

const PAGE_PATHS = [
  "overview",
  "overview?by=host&days=90",
  "overview?by=model&days=7",
  "activity",
  "approvals",
  "payments",
  "undelivered",
  "scores",
  "scores?view=routes",
  "scores?view=catalog",
  "scores/crawl.example",
  "mandates",
  "policy",
  "plans",
];
const DESKTOP_VIEWPORT = { width: 1360, height: 900 };
const PHONE_VIEWPORT = { width: 375, height: 760 };
const DISPLAY_MODES = [
  { name: "light", colorScheme: "light", viewport: DESKTOP_VIEWPORT },
  { name: "dark", colorScheme: "dark", viewport: DESKTOP_VIEWPORT },
  { name: "phone", colorScheme: "light", viewport: PHONE_VIEWPORT },
];
/** Matches the text that a missing or mistyped value leaves in a page. */
const INVALID_VALUE_PATTERN = /undefined|NaN|\[object|\bnull\b/;
const MAX_TAB_PRESSES = 100;
const SCENARIOS = { answer: answerApproval, read: readPage, tour: checkAllPages, keyboard: operateByKeyboard };

const [address, scenarioName, ...scenarioArguments] = process.argv.slice(2);
const browser = await launchBrowser();
const page = await browser.newPage({ viewport: DESKTOP_VIEWPORT, locale: "en-US" });
const browserErrors = collectBrowserErrors();

try {
  if (process.env.ASSETS) await serveAssetsFrom(process.env.ASSETS);
  await signIn();
  const report = await SCENARIOS[scenarioName](...scenarioArguments);
  console.log(JSON.stringify(report));
} finally {
  await browser.close();
  for (const error of browserErrors) console.error(error);
  process.exitCode = browserErrors.length > 0 ? 1 : 0;
}

/**
 * Decides the only pending approval request by clicking the button `buttonName`.
 * @param {string} buttonName
 * @param {string} [allowanceUsd] The amount to type into the allowance field first.
 * @returns {Promise<string>} The text of the confirmation toast.
 */
async function answerApproval(buttonName, allowanceUsd) {
  await page.getByRole("link", { name: "Approvals 1" }).click();
  if (allowanceUsd) await page.getByLabel("Allowance in USD").fill(allowanceUsd);
  await page.getByRole("button", { name: buttonName }).click();
  const confirmation = await page.locator(".toast").innerText();
  await page.getByText("Nothing is waiting").waitFor();
  return confirmation;
}

/**
 * Returns the text of the page at `pagePath`, and the count of elements that injected markup would have created.
 * @param {string} pagePath
 * @returns {Promise<{text: string, markup: number}>}
 */
async function readPage(pagePath) {
  await openPage(pagePath);
  return { text: await page.locator("main").innerText(), markup: await page.locator("main :is(img, b)").count() };
}

/**
 * Checks every page, and the page of one undelivered payment if there is any.
 * @param {string} [screenshotDirectory] Where to save a screenshot of each page in each display mode.
 * @returns {Promise<{problems: string[]}>}
 */
async function checkAllPages(screenshotDirectory) {
  await openPage("undelivered");
  const paymentPaths = await page
    .locator("a.row-link")
    .evaluateAll((links) => links.slice(0, 1).map((link) => link.hash.slice("#/".length)));

  const problems = [];
  for (const pagePath of [...PAGE_PATHS, ...paymentPaths]) {
    problems.push(...(await checkPage(pagePath, screenshotDirectory)));
  }
  return { problems };
}

/**
 * Checks the page at `pagePath` for invalid values, alerts, and horizontal overflow in each display mode.
 * @param {string} pagePath
 * @param {string} [screenshotDirectory]
 * @returns {Promise<string[]>} A description of each problem.
 */
async function checkPage(pagePath, screenshotDirectory) {
  await openPage(pagePath);
  const problems = [];
  const text = await page.locator("main").innerText();
  const alertCount = await page.getByRole("alert").count();
  if (INVALID_VALUE_PATTERN.test(text) || alertCount > 0) problems.push(`${pagePath}: ${text}`);

  for (const { name, colorScheme, viewport } of DISPLAY_MODES) {
    await Promise.all([page.emulateMedia({ colorScheme }), page.setViewportSize(viewport)]);
    const hasOverflow = await page.locator("html").evaluate((root) => root.scrollWidth > root.clientWidth);
    if (hasOverflow) problems.push(`${pagePath} overflows horizontally in ${name} mode`);
    if (screenshotDirectory) {
      const fileName = `${pagePath.replace(/\W+/g, "-")}.${name}.png`;
      await page.screenshot({ path: join(screenshotDirectory, fileName), fullPage: true });
    }
  }
  return problems;
}

/**
 * Pauses payments, checks a command and exports the payments, using only the keyboard.
 * @returns {Promise<{focused: string, verdict: string, csv: string}>} The label of the control that has the focus
 *   after pausing, the verdict on the command, and the exported file.
 */
async function operateByKeyboard() {
  await pressTabUntilFocused(page.getByRole("button", { name: "Pause payments" }));
  await page.keyboard.press("Enter");
  await page.getByRole("button", { name: "Resume payments" }).waitFor();
  const focusedLabel = await page.locator(":focus").getAttribute("aria-label");

  for (const name of ["Policy", "Command"]) {
    await pressTabUntilFocused(page.getByRole("link", { name, exact: true }));
    await page.keyboard.press("Enter");
  }
  await pressTabUntilFocused(page.getByLabel("Shell command"));
  await page.keyboard.type("git push\n");
  const verdict = await page.locator(".verdict .notice").innerText();

  await openPage("payments");
  await pressTabUntilFocused(page.getByRole("button", { name: "Export CSV" }));
  const [download] = await Promise.all([page.waitForEvent("download"), page.keyboard.press("Enter")]);
  return { focused: focusedLabel, verdict, csv: readFileSync(await download.path(), "utf8") };
}

/**
 * Launches the first Chromium on PATH, with its background network traffic disabled.
 * @returns {Promise<import("playwright-core").Browser>}
 */
function launchBrowser() {
  const candidatePaths = process.env.PATH.split(delimiter).map((directory) => join(directory, "chromium"));
  return chromium.launch({
    executablePath: candidatePaths.find(existsSync),
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
    ],
  });
}

/**
 * Starts recording page errors, console errors, dialogs and requests to other origins.
 * @returns {string[]} The list to which each is appended as it occurs.
 */
function collectBrowserErrors() {
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.stack));
  page.on("console", (message) => {
    if (message.type() === "error") errors.push(message.text());
  });
  page.on("dialog", async (dialog) => {
    errors.push(`unexpected dialog: ${dialog.message()}`);
    await dialog.dismiss();
  });
  page.on("request", (request) => {
    if (!request.url().includes(`//${address}/`)) errors.push(`unexpected request for ${request.url()}`);
  });
  return errors;
}

/**
 * Serves scripts, styles and images from `directory` instead of from the binary.
 * @param {string} directory
 * @returns {Promise<void>}
 */
async function serveAssetsFrom(directory) {
  await page.route(/\.(js|css|svg)$/, (route) =>
    route.fulfill({ path: join(directory, new URL(route.request().url()).pathname) }),
  );
}

/**
 * Signs in with ADMIN_TOKEN and waits for the Overview page.
 * @returns {Promise<void>}
 */
async function signIn() {
  await page.goto(`http://${address}/`);
  await page.getByLabel("Admin token").fill(process.env.ADMIN_TOKEN);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "Overview" }).waitFor();
  await waitUntilLoaded();
}

/**
 * Navigates to `pagePath` and waits for its data. The page is rendered again even if it is the current one.
 * @param {string} pagePath The URL fragment without its leading `#/`.
 * @returns {Promise<void>}
 */
async function openPage(pagePath) {
  await page.evaluate(async (fragment) => {
    globalThis.history.pushState(null, "", fragment);
    globalThis.dispatchEvent(new Event("hashchange"));
    await new Promise((resolve) => setTimeout(resolve));
  }, `#/${pagePath}`);
  await waitUntilLoaded();
}

/**
 * Waits until the page has a heading and none of its live regions is loading.
 * @returns {Promise<void>}
 */
async function waitUntilLoaded() {
  await page.locator("main:has(h1):not(:has([aria-busy]))").waitFor();
}

/**
 * Presses Tab until `control` has the focus. Throws if that takes more than `MAX_TAB_PRESSES`.
 * @param {import("playwright-core").Locator} control
 * @returns {Promise<void>}
 */
async function pressTabUntilFocused(control) {
  let pressCount = 0;
  while (!(await control.evaluate((element) => element.matches(":focus")))) {
    if (pressCount > MAX_TAB_PRESSES) throw new Error(`${control} is not focused after ${pressCount} Tab presses`);
    await page.keyboard.press("Tab");
    pressCount++;
  }
}
