// The Plans page: the project's plans, and the verification evidence for each step.
import { getJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderInlineCode,
  renderPageHeader,
  renderProgressBar,
  renderPropertyList,
  renderStatusIcon,
  renderTable,
  renderTitledCard,
} from "../components.js";
import { h } from "../dom.js";
import { capitalizeText, formatCount, formatTimestamp, getStatusTone } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {Child, Claim, Plan, PlanDetails, PlanProgress, ProjectStatus, Route} from "../types.js" */
/** @import {Step, StepEvidence, VerificationRun} from "../types.js" */

/** The page polls slowly, because the server examines every file of the project to evaluate a plan. */
const REFRESH_INTERVAL_MS = 15_000;

/**
 * Renders the Plans page, with the steps of the plan that the route names, or else of the first plan.
 * @param {Route} route
 * @returns {Child}
 */
export function renderPlansPage({ segments: [kind, name], query: { after } }) {
  const fetchPageData = async () => {
    /** @type {ProjectStatus} */
    const projectStatus = await getJson("plans");
    const selectedPlan = name ? { kind, name } : projectStatus.plans[0]?.plan;
    if (!selectedPlan) return { projectStatus, planDetails: null };

    const path = `plans/${encodeURIComponent(selectedPlan.kind)}/${encodeURIComponent(selectedPlan.name)}`;
    /** @type {PlanDetails} */
    const planDetails = await getJson(path, { after });
    return { projectStatus, planDetails };
  };
  return [
    renderPageHeader("Plans", "A step is complete only once its check has passed on the current files."),
    createLiveRegion(
      fetchPageData,
      ({ projectStatus, planDetails }) => renderProject(projectStatus, planDetails),
      REFRESH_INTERVAL_MS,
    ),
  ];
}

/**
 * Renders the selected plan, the claims that belong to no step, and the list of plans. A claim is a statement about
 * completed work that sentinel checks against the recorded evidence.
 * @param {ProjectStatus} projectStatus
 * @param {PlanDetails | null} planDetails Null if the project has no plans.
 * @returns {Child}
 */
function renderProject({ project, damage: logError, next: nextAction, items: claims, plans }, planDetails) {
  const standaloneClaims = claims.filter((claim) => claim.step === null);
  return [
    logError && h("p.notice.error", h("strong", "The log is damaged, so its records cannot be trusted. "), logError),
    planDetails
      ? [h("p.notice.info", h("strong", "Next. "), renderInlineCode(nextAction)), renderPlanCard(planDetails, claims)]
      : renderNoPlansCard(),
    standaloneClaims.length > 0 && renderTitledCard({ title: "Other claims" }, renderClaimTable(standaloneClaims)),
    plans.length > 1 && renderTitledCard({ title: "All plans" }, renderPlanTable(plans)),
    h("p.muted", "The project is ", h("code", project)),
  ];
}

/**
 * Renders the placeholder for a project that has no plans.
 * @returns {HTMLElement}
 */
function renderNoPlansCard() {
  const hint = ["To see another project, start sentinel there or give it ", h("code", "--project"), "."];
  return renderCard(
    renderEmptyState({ icon: "plans", title: "No plans in this project", hint, command: "sentinel plan create GOAL" }),
  );
}

/**
 * Renders `claims` with their verdicts and reasons.
 * @param {Claim[]} claims
 * @returns {HTMLElement}
 */
function renderClaimTable(claims) {
  const rows = claims.map(({ what: description, verdict, why: reason }) => [
    capitalizeText(description),
    renderBadge(verdict),
    reason && renderInlineCode(capitalizeText(reason)),
  ]);
  return renderTable(["Claim", "Evidence", "Why"], rows);
}

/**
 * Renders `plans` as a table in which each row links to the plan's steps.
 * @param {ProjectStatus["plans"]} plans
 * @returns {HTMLElement}
 */
function renderPlanTable(plans) {
  const rows = plans.map(({ plan, progress }) => [
    h("a.row-link", { href: buildPageUrl(["plans", plan.kind, plan.name]) }, h("strong", plan.goal)),
    plan.kind,
    renderBadge(getPlanState(plan)),
    renderPlanProgress(progress),
  ]);
  return renderTable(["Goal", "Kind", "State", "Progress"], rows);
}

/**
 * Returns the code that the state badge of `plan` displays.
 * @param {Plan} plan
 * @returns {string}
 */
function getPlanState(plan) {
  if (plan.active) return "active";
  return plan.archived ? "archived" : "inactive";
}

/**
 * Renders the count of completed steps, with a bar.
 * @param {PlanProgress} progress
 * @returns {HTMLElement}
 */
function renderPlanProgress({ completed, total }) {
  return h("div.meter", h("span.numeric", `${completed} of ${total}`), renderProgressBar(completed / total, "success"));
}

/**
 * Renders a plan's notes and one page of its steps.
 * @param {PlanDetails} planDetails
 * @param {Claim[]} claims The verdicts against the current files, which apply only to the active plan.
 * @returns {HTMLElement}
 */
function renderPlanCard({ plan, progress, steps, next: nextCursor }, claims) {
  const planClaims = plan.active && plan.kind === "plan" ? claims : [];
  const stepItems = steps.map((evidence) => {
    const stepClaim = planClaims.find((claim) => claim.step === evidence.step.id);
    return renderStep(evidence, stepClaim);
  });
  const nextPageUrl = nextCursor !== null && buildPageUrl(["plans", plan.kind, plan.name], { after: nextCursor });
  return renderTitledCard(
    { title: plan.goal, toolbar: renderPlanProgress(progress) },
    plan.notes.map((note) => h("p.muted", note)),
    h("ol.timeline", stepItems),
    nextPageUrl && h("footer.pagination", h("a.button", { href: nextPageUrl }, "Later steps")),
  );
}

/**
 * Renders a step with its status, its verdict and its latest verification run.
 * @param {StepEvidence} evidence
 * @param {Claim} [claim]
 * @returns {HTMLElement}
 */
function renderStep({ step, run, flaw: failureReason }, claim) {
  const { obstacle: blockingReason } = step;
  const verdict = claim?.verdict ?? (blockingReason ? "unproven" : "");
  const reason = claim?.why ?? blockingReason ?? describeDependencies(step);
  const notes = [step.result, reason, ...(claim?.test_changes ?? [])];

  const badges = h("span.toolbar", renderBadge(step.status), verdict && renderBadge(verdict));
  const body = h(
    "div",
    h("div.space-between", h("strong", `${step.id}. ${step.title}`), badges),
    notes.map((note) => note && h("p.muted", renderInlineCode(capitalizeText(note)))),
    !run && step.verify_command && h("p.muted", "To be checked with ", h("code", step.verify_command)),
    run && renderVerificationRun(run, failureReason),
  );
  return h("li", { "data-key": step.id }, renderStatusIcon(getStatusTone(verdict || step.status)), body);
}

/**
 * Returns a sentence that lists the incomplete dependencies of `step`, or null if it has none.
 * @param {Step} step
 * @returns {string | null}
 */
function describeDependencies(step) {
  return step.waits_for.length > 0 ? `It waits for step ${step.waits_for.join(", ")}.` : null;
}

/**
 * Renders `run` as a collapsible section, which starts expanded if there is a `failureReason`.
 * @param {VerificationRun} run
 * @param {string | null} failureReason
 * @returns {HTMLElement}
 */
function renderVerificationRun(run, failureReason) {
  const outcome = failureReason ? "failed verification" : "passed";
  const testCountText = run.tests_run === null ? "" : `, ${formatCount(run.tests_run, "test")}`;
  const output = (run.stdout + run.stderr).trim();
  return h(
    "details",
    { open: failureReason !== null },
    h("summary", h("code", run.command), ` ${outcome} at ${formatTimestamp(run.at)}`),
    renderPropertyList([
      ["Outcome", `Exit status ${run.exit_code} after ${run.duration_ms} ms${testCountText}`],
      ["Record", h("code", run.id)],
      ["Files", h("code", run.tree)],
    ]),
    output && h("pre", { tabindex: 0 }, output),
  );
}
