// Types shared by the dashboard's modules, and the fields of the admin API's responses that the pages read.
// Amounts are decimal strings, and timestamps are RFC 3339 strings.

/** Content for an element. Arrays are flattened, and falsy values other than 0 render nothing. */
export type Child = Node | string | number | false | null | undefined | Child[];

/** A semantic color. Each value is also the name of a CSS class and of an icon. */
export type Tone = "success" | "warning" | "error" | "info" | "neutral";

/** The parameters of a query string. Falsy values are omitted from the URL. */
export type QueryParams = Record<string, string | number | boolean | null | undefined>;

/** The part of the URL fragment that follows the page name. */
export interface Route {
  segments: string[];
  query: Record<string, string>;
}

/** An amount spent today, with the daily limit if one is set. */
export interface BudgetUsage {
  name: string;
  today_usd: string;
  payments: number;
  max_daily_usd?: string;
}

/** The response of `GET /api/status`. */
export interface Status {
  version: string;
  demo: boolean;
  /** The error from loading the policy file, if it is invalid. */
  policy_fault: string | null;
  spend: {
    today_usd: string;
    max_daily_usd: string;
    remaining_usd: string;
    trial_usd: string;
    trial_max_daily_usd: string;
    mode: string;
    payments: number;
    pending_approvals: number;
    paused: boolean;
    agents: BudgetUsage[];
  };
  model_spend: { all: BudgetUsage; agents: BudgetUsage[] };
}

/** The sum and the count of a set of payments or model calls. */
export interface SpendTotal {
  usd: string;
  payments: number;
}

/** The spend of one agent, host or model, in total and per day. */
export interface SpendSeries extends SpendTotal {
  name: string;
  daily_usd: string[];
}

/** The combined spend of all series, in total and per day. */
export interface SpendSummary {
  total: SpendTotal;
  daily_usd: string[];
}

/** The response of `GET /api/history`. Each list of series is sorted by descending spend. */
export interface SpendHistory extends SpendSummary {
  days: string[];
  agents: SpendSeries[];
  hosts: SpendSeries[];
  model_spend: SpendSummary & { models: SpendSeries[]; unpriced_calls: number };
  /** `at_least` is true if the total was truncated and is a lower bound. */
  undelivered: SpendTotal & { at_least: boolean };
}

/** The agent that sent a request, and the resource that it requested. */
interface RequestSummary {
  agent: string;
  host: string;
  path: string;
}

/** The amount, token and payee of a payment. */
interface PaymentTerms {
  amount_usd: string;
  amount_atomic: string;
  network: string;
  asset: string;
  pay_to: string;
}

/** A payment in the ledger. */
export interface Payment extends RequestSummary, PaymentTerms {
  id: number;
  at: string;
  http_method: string;
  port: number;
  scheme: string;
  method: string;
  payer: string;
  nonce: string;
  testnet: boolean;
  /** The authorization's expiry, in Unix seconds. */
  valid_before: number;
  /** The code of the reason why the payment was allowed. */
  basis: string;
  /** The refusal code that monitor mode overrode. */
  waived: string | null;
  approval_id: string | null;
  runs: string[];
  mandates: string[];
  state: string;
  delivery: string;
  /** The HTTP status of the seller's response. */
  status: number | null;
  latency_ms: number | null;
  transaction: string | null;
  /** The authorized maximum, if the seller charged by usage. */
  signed_usd: string | null;
  /** How the payment was reconciled: `used` or `expired` on the chain, or released by the `owner`. */
  proof: string | null;
  evidence: string | null;
  proved_at: string | null;
}

/** The response of `GET /api/payments` and `GET /api/undelivered`. `next` is the `before` of the next page. */
export interface PaymentList {
  payments: Payment[];
  next: number | null;
}

/** The response of `GET /api/payments/ID`. */
export interface PaymentDetails {
  payment: Payment;
  approval: Approval | null;
  /** How many requests carried the authorization, and until when a retry is not charged again. */
  repeats: { presentations: number; held_until: string | null };
}

/** A payment that was blocked or that required approval. */
export interface Refusal extends RequestSummary {
  at: string;
  decision: string;
  code: string;
  message: string;
  amount_usd: string | null;
  approval_id: string | null;
}

/** A policy decision. Exactly one field is set. */
export interface Decision {
  payment?: Payment;
  refusal?: Refusal;
}

/** The response of `GET /api/decisions`. `next` holds the query parameters of the next page. */
export interface DecisionList {
  decisions: Decision[];
  next: QueryParams | null;
}

/** An approval request, either pending or decided. */
export interface Approval extends RequestSummary, PaymentTerms {
  id: string;
  state: string;
  asked_at: string;
  expires_at: string;
  code: string;
  message: string;
  allowance_usd: string | null;
  allowance_spent_usd: string | null;
}

/** An item of `GET /api/mandates`. In a scope list, `*` matches anything. */
export interface Mandate {
  id: string;
  status: string;
  in_force: boolean;
  agent: string;
  signer: string;
  network: string;
  domains: string[];
  categories: string[];
  payees: string[];
  not_before: string;
  expiry: string;
  max_per_request_usd: string;
  cap_usd: string;
  spent_usd: string;
}

/** A host's RouteScore on either mainnet or testnets, and the decision that it implies. */
export interface Assessment {
  tier: string;
  decision: string;
  message: string;
  score: number;
  confidence: number;
  paid_calls: number;
  /** The initial score. The fields after it are the terms that are added to or subtracted from it. */
  prior: number;
  delivered: number;
  failed: number;
  slow: number;
  wrong_type: number;
  overpriced: number;
  /** The penalty for errors in unpaid requests. */
  minor: number;
}

/** A host's assessments for a payment of `amount_usd`, with the policy's score thresholds. */
export interface HostScore {
  domain: string;
  amount_usd: string;
  auto_allow_min: number;
  approval_below: number;
  block_below: number;
  mainnet: Assessment;
  testnet: Assessment | null;
}

/** A service in the catalog. */
export interface Service {
  url: string;
  name: string;
  category: string;
  source: string;
  price_usd: string | null;
  description: string | null;
}

/** The response of `GET /api/scores/HOST`. */
export interface HostDetails {
  score: HostScore;
  services: Service[];
}

/** The response of `GET /api/services`. `matching` counts the matches before `limit` is applied. */
export interface ServiceList {
  matching: number;
  services: Service[];
}

/** An item of `GET /api/routes`: endpoints that serve the same API. */
export interface FallbackRoute {
  name: string;
  safe_to_replay: boolean;
  timeout: string;
  endpoints: { url: string; score: HostScore }[];
}

/** The value of a policy key. A list is sent as its length and its first entries. */
export type PolicyValue = string | number | boolean | null | { count: number; first: string[] };

/** A TOML table of the policy. */
export type PolicyTable = Record<string, PolicyValue>;

/** The response of `GET /api/policy`. */
export interface PolicyReport {
  file: string | null;
  warnings: string[];
  policy: Record<string, PolicyTable> & { mode: string; wallet: boolean; agents: PolicyTable[] };
}

/** The response of `POST /api/check`. In monitor mode, `would_be` is the decision under enforcement. */
export interface CheckResult {
  decision: string;
  message: string;
  code: string | null;
  would_be?: string;
}

/** A plan or a campaign. */
export interface Plan {
  kind: string;
  name: string;
  goal: string;
  active: boolean;
  archived: boolean;
  notes: string[];
}

/** The step counts of a plan. */
export interface PlanProgress {
  total: number;
  completed: number;
}

/** A claim of completed work, with its verdict against the project's current files. */
export interface Claim {
  /** The description of the work. */
  what: string;
  step: number | null;
  verdict: string;
  /** The explanation of `verdict`. */
  why: string | null;
  test_changes: string[];
}

/** The response of `GET /api/plans`. */
export interface ProjectStatus {
  project: string;
  /** The integrity error of the project's log, if it is corrupted. */
  damage: string | null;
  /** The suggested next action. */
  next: string;
  items: Claim[];
  plans: { plan: Plan; progress: PlanProgress }[];
}

/** A recorded run of a step's verification command. `tree` is the hash of the files that it ran on. */
export interface VerificationRun {
  id: string;
  at: string;
  command: string;
  tree: string;
  stdout: string;
  stderr: string;
  exit_code: number;
  duration_ms: number;
  tests_run: number | null;
}

/** A step of a plan. `waits_for` lists the IDs of its incomplete dependencies. */
export interface Step {
  id: number;
  title: string;
  status: string;
  result: string | null;
  /** The reason why a started or completed step is not verified. */
  obstacle: string | null;
  /** Whether a passing check verifies the step. */
  proven: boolean;
  waits_for: number[];
  verify_command?: string;
}

/** A step with its latest run. `flaw` is the reason why that run does not verify the step. */
export interface StepEvidence {
  step: Step;
  run: VerificationRun | null;
  flaw: string | null;
}

/** The response of `GET /api/plans/KIND/NAME`. `next` is the `after` of the next page. */
export interface PlanDetails {
  plan: Plan;
  progress: PlanProgress;
  steps: StepEvidence[];
  next: number | null;
}
