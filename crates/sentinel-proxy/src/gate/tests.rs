//! A model-based test that compares the gate's decisions on a real ledger with those of an in-memory reference model.

use std::sync::Arc;

use alloy_primitives::{B256, U256};
use jiff::{SignedDuration, Timestamp};
use proptest::{prelude::*, sample::Index};
use sentinel_config::liveness::LivenessLocks;
use sentinel_core::{
    money::Usd,
    payment::{Payment, PaymentTerms, credential::PaymentCredential, receipt::SettlementReceipt},
    policy::Policy,
    refusal::RefusalCode,
    testing::{parse_host, parse_policy},
};
use sentinel_ledger::{
    Clock, Durability, LedgerError, LedgerLocation, LedgerState, LedgerStore, LedgerTransaction, Principal,
    RequestInfo, RunContext, SqlError, SqlResult,
    approvals::ApprovalResponse,
    payments::{PaymentOutcome, PaymentState},
    purchase_locks::PurchaseKey,
    totals::to_utc_date,
};
use sentinel_test_util::{build_proptest_config, database};

use super::{
    admission::{AdmissionInput, AdmissionOutcome, RetryAction},
    approvals::apply_approval_response,
    evaluation::DecisionContext,
    in_flight::InFlightPayments,
    refusals::{ApprovalSubmission, PricedRefusal},
    simulator::build_https_origin,
};
use crate::reports::spend::build_spend_report;

const POLICY_TOML: &str = "
    agents.small = { token = 't', max_daily = 0.12 }
    payments = { max_daily = 0.30, trusted_domains = ['trusted.test'], approval_expiry = '1000d' }
";
const SMALL_AGENT: &str = "small";
const UNKNOWN_HOST: &str = "new.test";
const DAILY_LIMIT_CENTS: u64 = 30;
const SMALL_AGENT_LIMIT_CENTS: u64 = 12;
const RUN_LIMIT_CENTS: u64 = 20;
const TRIAL_PAYMENT_LIMIT_CENTS: u64 = 2;
const TRIAL_POOL_LIMIT_CENTS: u64 = 25;
const ATOMIC_UNITS_PER_CENT: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Purchase {
    agent: &'static str,
    host: &'static str,
    cents: u64,
}

#[derive(Clone, Copy, Debug)]
struct PaymentAttempt {
    purchase: Purchase,
    /// Nonces are drawn from a small range, so authorizations repeat.
    nonce: u8,
    is_in_run: bool,
}

#[derive(Clone, Debug)]
enum Step {
    /// Admits `attempts` in one transaction. With `should_approve`, then approves those that require approval.
    Pay {
        attempts: Vec<PaymentAttempt>,
        should_approve: bool,
    },
    /// Ends one in-flight request: settles its payment if `is_sent`, and otherwise voids its reservation.
    Finish {
        request_index: Index,
        is_sent: bool,
        is_success: bool,
    },
    /// Admits a payment in a transaction that then fails.
    FailCommit(PaymentAttempt),
    Restart,
    AdvanceHours(i64),
}

fn generate_attempt() -> impl Strategy<Value = PaymentAttempt> {
    let agents = prop::sample::select(vec![SMALL_AGENT, "large"]);
    let hosts = prop::sample::select(vec!["trusted.test", UNKNOWN_HOST]);
    (agents, hosts, 1..5u64, 0..12u8, any::<bool>()).prop_map(|(agent, host, cents, nonce, is_in_run)| PaymentAttempt {
        purchase: Purchase { agent, host, cents },
        nonce,
        is_in_run,
    })
}

fn generate_step() -> impl Strategy<Value = Step> {
    let generate_payments = |batch_sizes| {
        (prop::collection::vec(generate_attempt(), batch_sizes), any::<bool>())
            .prop_map(|(attempts, should_approve)| Step::Pay { attempts, should_approve })
    };
    let finish = any::<(Index, bool, bool)>().prop_map(|(request_index, is_sent, is_success)| Step::Finish {
        request_index,
        is_sent,
        is_success,
    });
    prop_oneof![
        10 => generate_payments(1..=1),
        2 => generate_payments(2..=8),
        8 => finish,
        1 => generate_attempt().prop_map(|attempt| Step::FailCommit(PaymentAttempt { nonce: 99, ..attempt })),
        1 => Just(Step::Restart),
        1 => (1..20i64).prop_map(Step::AdvanceHours),
    ]
}

struct ReferencePayment {
    attempt: PaymentAttempt,
    is_approved: bool,
    timestamp: Timestamp,
    /// The number of requests that carry it and were not voided.
    send_count: u32,
    state: PaymentState,
}

#[derive(Default)]
struct ReferenceLedger {
    payments: Vec<ReferencePayment>,
    /// The unused approvals. One that is restored can coexist with a newer one for the same purchase.
    approvals: Vec<Purchase>,
}

impl ReferenceLedger {
    fn sum_cents(&self, predicate: impl Fn(&ReferencePayment) -> bool) -> u64 {
        let counted_payments = self.payments.iter().filter(|payment| payment.state != PaymentState::Released);
        counted_payments.filter(|payment| predicate(payment)).map(|payment| payment.attempt.purchase.cents).sum()
    }

    fn sum_daily_cents(&self, now: Timestamp, predicate: impl Fn(&ReferencePayment) -> bool) -> u64 {
        self.sum_cents(|payment| to_utc_date(payment.timestamp) == to_utc_date(now) && predicate(payment))
    }

    fn sum_trial_cents(&self, now: Timestamp) -> u64 {
        self.sum_daily_cents(now, |payment| payment.attempt.purchase.host == UNKNOWN_HOST && !payment.is_approved)
    }

    /// Returns the payment's id, or the code of its refusal.
    fn admit_payment(&mut self, attempt: PaymentAttempt, now: Timestamp) -> Result<i64, RefusalCode> {
        let purchase = attempt.purchase;
        let has_same_authorization = |payment: &ReferencePayment| {
            payment.attempt.nonce == attempt.nonce
                && payment.attempt.purchase.cents == purchase.cents
                && payment.state != PaymentState::Released
        };
        if let Some(index) = self.payments.iter().position(has_same_authorization) {
            if self.payments[index].attempt.purchase.host != purchase.host {
                return Err(RefusalCode::AuthorizationReused);
            }
            self.payments[index].send_count += 1;
            return Ok(index as i64 + 1);
        }

        self.check_budgets(attempt, now)?;
        let approval_code = self.find_approval_code(purchase, now);
        if let Some(code) = approval_code {
            let index = self.approvals.iter().position(|approved| *approved == purchase).ok_or(code)?;
            self.approvals.swap_remove(index);
        }
        let is_approved = approval_code.is_some();
        self.payments.push(ReferencePayment {
            attempt,
            is_approved,
            timestamp: now,
            send_count: 1,
            state: PaymentState::Reserved,
        });
        Ok(self.payments.len() as i64)
    }

    fn check_budgets(&self, attempt: PaymentAttempt, now: Timestamp) -> Result<(), RefusalCode> {
        let Purchase { agent, cents, .. } = attempt.purchase;
        let agent_cents = self.sum_daily_cents(now, |payment| payment.attempt.purchase.agent == agent);
        if self.sum_daily_cents(now, |_| true) + cents > DAILY_LIMIT_CENTS {
            Err(RefusalCode::DailyBudgetExceeded)
        } else if agent == SMALL_AGENT && agent_cents + cents > SMALL_AGENT_LIMIT_CENTS {
            Err(RefusalCode::AgentBudgetExceeded)
        } else if attempt.is_in_run && self.sum_cents(|payment| payment.attempt.is_in_run) + cents > RUN_LIMIT_CENTS {
            Err(RefusalCode::RunBudgetExceeded)
        } else {
            Ok(())
        }
    }

    /// Returns the reason that `purchase` requires approval, if it does.
    fn find_approval_code(&self, purchase: Purchase, now: Timestamp) -> Option<RefusalCode> {
        if purchase.host != UNKNOWN_HOST {
            None
        } else if purchase.cents > TRIAL_PAYMENT_LIMIT_CENTS {
            Some(RefusalCode::UnknownTrialExceeded)
        } else if self.sum_trial_cents(now) + purchase.cents > TRIAL_POOL_LIMIT_CENTS {
            Some(RefusalCode::TrialPoolExhausted)
        } else {
            None
        }
    }

    fn finish_request(&mut self, payment_id: i64, is_sent: bool, is_success: bool) {
        let payment = &mut self.payments[payment_id as usize - 1];
        payment.send_count -= u32::from(!is_sent);
        payment.state = match payment.state {
            PaymentState::Reserved if payment.send_count == 0 => PaymentState::Released,
            state if !is_sent || state == PaymentState::Settled => state,
            _ if is_success => PaymentState::Settled,
            _ => PaymentState::Unknown,
        };
        if payment.state == PaymentState::Released && payment.is_approved {
            self.approvals.push(payment.attempt.purchase);
        }
    }
}

impl PaymentAttempt {
    fn build_request(self) -> RequestInfo {
        let mut run = RunContext::new(Some(Usd::from_cents(RUN_LIMIT_CENTS)));
        run.id = "constant".into();
        let runs = if self.is_in_run { vec![run] } else { Vec::new() };
        RequestInfo {
            principal: Principal { agent: self.purchase.agent.parse().unwrap(), runs },
            origin: build_https_origin(&parse_host(self.purchase.host)),
            http_method: http::Method::GET,
            path: "/".into(),
            route_hash: None,
        }
    }

    fn build_input(self, policy: &Policy) -> AdmissionInput {
        let asset = policy.assets.iter_by_network("eip155:8453").next().unwrap().clone();
        let atomic_amount = U256::from(self.purchase.cents * ATOMIC_UNITS_PER_CENT);
        let payment = Payment {
            protocol: "x402",
            version: Some(2),
            scheme: "exact",
            method: "eip3009",
            terms: PaymentTerms::new(asset, "payee".into(), atomic_amount),
            payer: "payer".into(),
            nonce: self.nonce.to_string(),
            valid_before: Some(0),
            channel_update: None,
            unpriced_effects: None,
            fingerprint: B256::left_padding_from(&[self.nonce, self.purchase.cents as u8]),
            is_signature_verified: true,
            allowance_extensions: Vec::new(),
            details: Vec::new(),
        };
        AdmissionInput {
            payment,
            credential: PaymentCredential::Meta("", Default::default()),
            // Each attempt is a separate purchase, so that none is treated as a retry.
            purchase: PurchaseKey {
                request_hash: sentinel_util::random::generate_bytes().into(),
                ..Default::default()
            },
            quoted_price: None,
            mime_type: None,
            precheck_refusal: None,
            disconnect_probe: None,
            node_request: None,
        }
    }
}

/// Admits `attempts` in one transaction, which fails at its end if `should_fail`.
fn admit_batch(
    store: &mut LedgerStore,
    policy: &Policy,
    attempts: &[PaymentAttempt],
    now: Timestamp,
    should_fail: bool,
) -> Result<Vec<Result<i64, PricedRefusal>>, LedgerError> {
    let in_flight: &Arc<_> = &InFlightPayments::new("proxy-a".into(), LivenessLocks("/dev/null/locks".into()));
    let payments: Vec<_> =
        attempts.iter().map(|attempt| (attempt.build_request(), attempt.build_input(policy))).collect();
    let build_context = |request| DecisionContext { policy, in_flight, request, now };
    let mut state = LedgerState::default();
    for (request, input) in &payments {
        build_context(request).request_admission(&mut state, input);
    }
    // No row is loaded after the first round trip, so reading one that was not requested panics.
    store.write_state(Durability::Unsynced, state, |transaction, state| {
        let mut results = Vec::new();
        for (request, input) in &payments {
            let context = build_context(request);
            let class = context.classify_payment(state, input);
            results.push(match context.admit_payment(state, input, class, RetryAction::ResendOriginal) {
                AdmissionOutcome::Granted(admission) => Ok(admission.guard.payment_id),
                AdmissionOutcome::Refused(refusal) => Err(refusal),
                AdmissionOutcome::RetryInProgress | AdmissionOutcome::FacilitatorSettlement(_) => {
                    panic!("no attempt is a retry or a settlement")
                }
            });
        }
        if should_fail {
            transaction.apply_changes(std::mem::take(state))?;
            return Err(SqlError::Unreachable("injected failure".into()));
        }
        Ok(results)
    })
}

/// Requests approval for `attempt` if its `refusal` allows that, and grants it if `should_approve`. Returns whether that
/// added an approval.
fn request_approval(
    transaction: &LedgerTransaction,
    attempt: PaymentAttempt,
    refusal: &PricedRefusal,
    should_approve: bool,
    now: Timestamp,
) -> SqlResult<bool> {
    let Some(draft) = &refusal.approval_draft else { return Ok(false) };
    let (ApprovalSubmission::Created(id) | ApprovalSubmission::Existing(id)) =
        draft.submit(transaction, &attempt.build_request(), &refusal.refusal, now, Timestamp::MAX)?
    else {
        panic!("too many requests are pending");
    };
    let is_pending = transaction.get_approval_request(&id)?.unwrap().state.as_str() == "pending";
    if should_approve {
        apply_approval_response(transaction, &id, ApprovalResponse::ApproveOnce, now, Timestamp::MAX)?.unwrap();
    }
    Ok(should_approve && is_pending)
}

fn run_steps(steps: Vec<Step>) -> Result<(), TestCaseError> {
    let directory = tempfile::tempdir()?;
    let policy = parse_policy(POLICY_TOML);
    let server_url = database::create_test_database().map(|url| url.parse().unwrap());
    let location = LedgerLocation { file: directory.path().join("ledger.db"), server_url };
    // Two connections alternate, as two processes would.
    let mut stores = [LedgerStore::open(&location)?, LedgerStore::open(&location)?];
    let mut reference = ReferenceLedger::default();
    let mut in_flight_ids = Vec::new();
    let clock = Clock::manual(Timestamp::from_second(1_800_000_000)?);

    for (step_index, step) in steps.into_iter().enumerate() {
        let store = &mut stores[step_index % 2];
        let now = clock.now();
        match step {
            Step::Pay { attempts, should_approve } => {
                let results = admit_batch(store, &policy, &attempts, now, false)?;
                for (attempt, result) in attempts.iter().zip(&results) {
                    let actual = result.as_ref().copied().map_err(|priced| priced.refusal.code);
                    prop_assert_eq!(actual, reference.admit_payment(*attempt, now));
                    in_flight_ids.extend(actual.ok());
                }
                for (attempt, result) in attempts.into_iter().zip(results) {
                    let Err(refusal) = result else { continue };
                    if store.write(Durability::Unsynced, |transaction| {
                        request_approval(transaction, attempt, &refusal, should_approve, now)
                    })? {
                        reference.approvals.push(attempt.purchase);
                    }
                }
            }
            Step::Finish { .. } if in_flight_ids.is_empty() => {}
            Step::Finish { request_index, is_sent, is_success } => {
                let id = in_flight_ids.swap_remove(request_index.index(in_flight_ids.len()));
                let receipt = Some(SettlementReceipt { is_success, ..SettlementReceipt::default() });
                let outcome = PaymentOutcome { receipt, ..PaymentOutcome::default() };
                store.write(Durability::Unsynced, |transaction| {
                    if is_sent { transaction.settle_payment(id, &outcome) } else { transaction.void_reservation(id) }
                })?;
                reference.finish_request(id, is_sent, is_success);
            }
            Step::FailCommit(attempt) => prop_assert!(admit_batch(store, &policy, &[attempt], now, true).is_err()),
            Step::Restart => {
                stores = [LedgerStore::open(&location)?, LedgerStore::open(&location)?];
                // The requests in flight end with their process, and record no outcome.
                in_flight_ids.clear();
            }
            Step::AdvanceHours(hours) => clock.advance(SignedDuration::from_hours(hours)),
        }

        let now = clock.now();
        let report = stores[0].read(|transaction| build_spend_report(transaction, &policy, now))?;
        prop_assert_eq!(report.today_usd, Usd::from_cents(reference.sum_daily_cents(now, |_| true)));
        prop_assert_eq!(report.trial_usd, Usd::from_cents(reference.sum_trial_cents(now)));
        prop_assert_eq!(report.hosts.iter().fold(Usd::ZERO, |sum, host| sum + host.today_usd), report.today_usd);
    }

    let records = stores[1].read(|transaction| transaction.find_payments(&Default::default(), u32::MAX))?;
    let expected_states = reference.payments.iter().map(|payment| payment.state);
    prop_assert!(records.iter().rev().map(|record| record.state).eq(expected_states));
    Ok(())
}

proptest! {
    #![proptest_config(build_proptest_config(40))]

    #[test]
    fn reserve_settle_release_and_restart_follow_the_model(steps in prop::collection::vec(generate_step(), 1..200)) {
        run_steps(steps)?;
    }
}
