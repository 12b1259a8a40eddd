//! The server of the control socket, which runs in the outer proxy.

use std::{io, sync::Arc, time::Duration};

use jiff::Timestamp;
use sentinel_core::{
    payment::{
        challenge::Challenge,
        decode_header,
        external_receipt::{self, ReceiptParseError},
    },
    policy::AgentName,
    refusal::Refusal,
};
use sentinel_ledger::{Durability, LedgerStore, LedgerTransaction, Principal, RunContext, SqlResult};
use sentinel_proxy::{
    gate::runs::{MAX_NESTED_RUNS, NestedRunGuard, RunRegistry},
    reports::spend,
    server::{ProxyServer, accept_connection},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{OnceCell, Semaphore},
    task::JoinSet,
};

use super::{
    ControlEnvelope, ControlRequest, ControlResponse, MAX_LINE_BYTES, RunMembership,
    payment::{ControlPaymentSession, NoOpenPaymentError},
};
use crate::{
    environment::ProxyEnvironment,
    query::{self, ReportQuery},
};

/// The maximum number of open connections. Further connections wait to be accepted.
/// Each nested run uses one, and so does each payment to a stdio server.
const MAX_CONNECTIONS: usize = MAX_NESTED_RUNS + 256;
/// How long a connection without a nested run or an open payment may take to send its next request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Limits the concurrent reports. Each reads on a ledger connection of its own, so that none delays a payment.
static READER_SEMAPHORE: Semaphore = Semaphore::const_new(2);
/// Set once the ledger exists. The writer's first transaction creates a PostgreSQL ledger, so reports wait for it.
static LEDGER_INITIALIZED: OnceCell<()> = OnceCell::const_new();

/// The reason that a request is rejected. The client receives its message.
#[derive(Debug, thiserror::Error)]
enum RequestError {
    #[error("the run's socket does not accept this request")]
    UnknownRequest,
    #[error("the run that this process belongs to has ended")]
    RunEnded,
    #[error("{MAX_NESTED_RUNS} runs are already open inside this one")]
    TooManyNestedRuns,
    #[error("this connection has opened no run")]
    NoNestedRun,
    #[error("the challenge is malformed")]
    InvalidChallenge,
    #[error("{}", .0.message)]
    InvalidPayment(Refusal),
    #[error(transparent)]
    InvalidReceipt(#[from] ReceiptParseError),
    #[error(transparent)]
    NoOpenPayment(#[from] NoOpenPaymentError),
    /// The cause is omitted, because it names the owner's files.
    #[error("the ledger cannot be read; tell the owner")]
    LedgerUnreadable,
}

/// Serves the control socket of one outermost run.
pub struct ControlServer {
    /// The proxy of the run.
    pub proxy: Arc<ProxyServer>,
    /// The outermost run and the runs that are nested in it.
    pub runs: Arc<RunRegistry>,
    /// The proxy settings of the outermost run.
    pub environment: ProxyEnvironment,
}

/// The state of one control connection, which is dropped when the connection closes.
struct ConnectionState {
    nested_run: Option<NestedRunGuard>,
    payment_session: ControlPaymentSession,
}

impl ControlServer {
    /// Accepts connections from `listener` until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            while connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            if let Some((tcp, _)) = accept_connection(&listener).await {
                connections.spawn(self.clone().serve_connection(tcp));
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, tcp: TcpStream) -> io::Result<()> {
        let payment_session = ControlPaymentSession::from_stream(&tcp)?;
        let mut state = ConnectionState { nested_run: None, payment_session };
        let mut stream = BufReader::new(tcp);
        loop {
            let may_stay_idle = state.nested_run.is_some() || state.payment_session.has_open_payment();
            let timeout = if may_stay_idle { Duration::MAX } else { REQUEST_TIMEOUT };
            let mut line = String::new();
            let mut limited_stream = (&mut stream).take(MAX_LINE_BYTES);
            let byte_count = tokio::time::timeout(timeout, limited_stream.read_line(&mut line)).await??;
            if byte_count == 0 {
                return Ok(());
            }
            let response: ControlResponse =
                self.handle_line(&line, &mut state).await.map_err(|error| error.to_string());
            stream.write_all(format!("{}\n", json!(response)).as_bytes()).await?;
        }
    }

    async fn handle_line(&self, line: &str, state: &mut ConnectionState) -> Result<Value, RequestError> {
        let ControlEnvelope { token, request } = serde_json::from_str(line).or(Err(RequestError::UnknownRequest))?;
        let principal = self.runs.resolve_principal(token.as_deref()).ok_or(RequestError::RunEnded)?;
        let gate = &self.proxy.admission;
        let config = gate.policy.load_latest().await;
        let now = Timestamp::now();
        match request {
            ControlRequest::Query(query) => {
                if matches!(query, ReportQuery::Spend | ReportQuery::Stats { .. }) {
                    self.flush_ledger().await;
                }
                self.read_ledger(move |transaction| {
                    query::execute_query(transaction, &config.policy, Some(&principal), query, now)
                })
                .await
            }
            ControlRequest::DecodeHeader(header) => {
                let payment = decode_header(header.as_bytes(), &config.policy.assets, &[]);
                Ok(spend::describe_payment(&payment.map_err(RequestError::InvalidPayment)?, now))
            }
            ControlRequest::JoinRun => Ok(self.build_membership(principal.agent, token)),
            ControlRequest::OpenNestedRun { budget, model_budget } => {
                let mut run = RunContext::new(budget);
                run.model_budget = model_budget;
                self.open_nested_run(principal, run, state)
            }
            ControlRequest::GetRunSummary => {
                let run = state.nested_run.as_ref().ok_or(RequestError::NoNestedRun)?.token.run().clone();
                self.flush_ledger().await;
                self.read_ledger(move |transaction| Ok(json!(spend::summarize_run(transaction, &run, now)?))).await
            }
            ControlRequest::GetMcpPolicy => Ok(json!((&config.policy.mcp, config.policy.mode))),
            ControlRequest::ParseReceipt(text) => {
                Ok(json!(external_receipt::parse_receipts(&text, &config.policy.assets, &Default::default())?))
            }
            ControlRequest::RecordChallenge { target, challenge } => {
                let challenge = Challenge::from_json(challenge.as_bytes()).ok_or(RequestError::InvalidChallenge)?;
                target.record_challenge(gate, &principal, &challenge);
                Ok(Value::Null)
            }
            ControlRequest::AdmitPayment(payment) => {
                Ok(json!(state.payment_session.admit_payment(gate, &principal, payment).await))
            }
            ControlRequest::RecordResponse { has_failed, is_payment_required } => {
                state.payment_session.record_response(has_failed, is_payment_required).await?;
                Ok(Value::Null)
            }
            ControlRequest::CompletePayment => {
                state.payment_session.complete_payment()?;
                Ok(Value::Null)
            }
            ControlRequest::RecordModelCall(usage) => {
                let call = usage.calculate_cost(&config.policy.models);
                if !usage.is_metered_by_proxy {
                    gate.count_model_call(&principal, &call);
                }
                Ok(json!(call))
            }
        }
    }

    /// Opens `run` inside the runs of `principal`, for the lifetime of `state`, and returns its membership.
    fn open_nested_run(
        &self,
        principal: Principal,
        run: RunContext,
        state: &mut ConnectionState,
    ) -> Result<Value, RequestError> {
        let agent = principal.agent.clone();
        let guard = self.runs.open_nested_run(principal, run).ok_or(RequestError::TooManyNestedRuns)?;
        let token = guard.token.secret.expose().to_owned();
        state.nested_run = Some(guard);
        Ok(self.build_membership(agent, Some(token)))
    }

    fn build_membership(&self, agent: AgentName, token: Option<String>) -> Value {
        let environment = self.environment.with_token(token);
        json!(RunMembership { agent, is_sandboxed: self.runs.is_sandboxed(), environment })
    }

    /// Waits for the queued ledger writes. Model calls are recorded asynchronously, so the latest may still be queued.
    async fn flush_ledger(&self) {
        let _ = self.proxy.admission.ledger.write(Durability::Unsynced, |_| Ok(())).await;
    }

    async fn read_ledger(
        &self,
        read: impl FnOnce(&LedgerTransaction) -> SqlResult<Value> + Send + 'static,
    ) -> Result<Value, RequestError> {
        LEDGER_INITIALIZED.get_or_init(|| self.flush_ledger()).await;
        let _reader_permit = READER_SEMAPHORE.acquire().await;
        let location = self.proxy.admission.ledger.location();
        match tokio::task::spawn_blocking(move || LedgerStore::open_existing(&location)?.read(read)).await {
            Ok(Ok(report)) => Ok(report),
            _ => Err(RequestError::LedgerUnreadable),
        }
    }
}
