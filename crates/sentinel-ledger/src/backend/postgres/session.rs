//! Pipelines statements to PostgreSQL, since every proxy waits while one of them holds the write lock.
//!
//! A write is queued, and is sent with the next query or with the commit.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use tokio_postgres::{
    Client, Row, Statement,
    types::{ToSql, Type},
};

use super::connection::{PgConnection, to_array_type, to_scalar_type};
use crate::{
    SqlError, SqlResult,
    backend::{BatchQuery, BatchStatement, RowVisitor, SqlExecutor},
    sql::{OwnedParams, SqlRow, SqlValue},
};

/// The queue is flushed when it holds this many requests.
const MAX_QUEUED_REQUESTS: usize = 2000;
/// The number of rows that one fetch from a cursor returns.
const PAGE_ROW_COUNT: usize = 2000;

pub(super) struct PgSession {
    connection: PgConnection,
    /// The timeout of one round trip.
    pub(super) timeout: Duration,
    /// Set when a round trip times out. Nothing is sent after that.
    has_timed_out: Cell<bool>,
    prepared_statements: RefCell<HashMap<StatementSignature, Statement>>,
    queue: RefCell<Vec<Request>>,
    next_cursor_id: Cell<u64>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct StatementSignature {
    sql: String,
    param_types: Vec<Type>,
}

enum Request {
    /// Statements without parameters, which are not prepared.
    Script(&'static str),
    Statement(StatementSignature, OwnedParams),
    /// A statement that takes each column of the rows as an array.
    ArrayStatement(StatementSignature, Vec<OwnedParams>),
}

impl PgSession {
    pub(super) fn new(connection: PgConnection, timeout: Duration) -> Self {
        Self {
            connection,
            timeout,
            has_timed_out: Cell::new(false),
            prepared_statements: RefCell::default(),
            queue: RefCell::default(),
            next_cursor_id: Cell::new(0),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.connection.client.is_closed()
    }

    pub(super) fn clear_queue(&self) {
        self.queue.borrow_mut().clear();
    }

    /// Sends the queued requests followed by `script`.
    pub(super) fn run_script(&self, script: &'static str) -> SqlResult<()> {
        self.queue_script(script);
        self.flush().map(drop)
    }

    pub(super) fn queue_script(&self, script: &'static str) {
        self.queue.borrow_mut().push(Request::Script(script));
    }

    /// Queues a statement, and returns the index of its result in the next [`flush`](Self::flush).
    pub(super) fn queue_statement(&self, sql: &str, params: &[SqlValue]) -> usize {
        let param_types = params.iter().map(|value| to_scalar_type(value.sql_type())).collect();
        let params = params.iter().cloned().map(SqlValue::into_owned).collect();
        let mut queue = self.queue.borrow_mut();
        queue.push(Request::Statement(StatementSignature { sql: sql.to_owned(), param_types }, params));
        queue.len() - 1
    }

    /// Queues `queries`, and returns the index of their first result in the next [`flush`](Self::flush).
    pub(super) fn queue_queries(&self, queries: &[&mut dyn BatchQuery]) -> usize {
        let first_index = self.queue.borrow().len();
        for query in queries {
            self.queue_batch(query.statement(), query.keys().to_vec());
        }
        first_index
    }

    /// Queues one request if `statement` has an array form, and otherwise one for each of `rows`.
    fn queue_batch(&self, statement: BatchStatement, rows: Vec<OwnedParams>) {
        let Some(array_sql) = statement.array_sql else {
            for params in &rows {
                self.queue_statement(statement.sql, params);
            }
            return;
        };
        let param_types = rows.first().into_iter().flatten().map(|value| to_array_type(value.sql_type())).collect();
        let signature = StatementSignature { sql: array_sql.to_owned(), param_types };
        self.queue.borrow_mut().push(Request::ArrayStatement(signature, rows));
    }

    fn flush_if_full(&self) -> SqlResult<()> {
        let is_full = self.queue.borrow().len() >= MAX_QUEUED_REQUESTS;
        if is_full { self.flush().map(drop) } else { Ok(()) }
    }

    /// Sends the queued requests in one round trip, and returns the rows of each. Another round trip precedes it if a
    /// statement has not been prepared on this connection.
    pub(super) fn flush(&self) -> SqlResult<Vec<Vec<Row>>> {
        let requests = self.queue.take();
        self.prepare_statements(&requests)?;
        let prepared_statements = self.prepared_statements.borrow();
        let client = &self.connection.client;
        // Each request is sent when it is first polled, which is in order. The first error is the cause of the rest.
        let responses = join_all(requests.iter().map(|request| request.send(client, &prepared_statements)));
        self.block_on(async { Ok(responses.await.into_iter().collect::<Result<_, _>>()?) })
    }

    fn prepare_statements(&self, requests: &[Request]) -> SqlResult<()> {
        let mut prepared_statements = self.prepared_statements.borrow_mut();
        let new_signatures: HashSet<_> = requests
            .iter()
            .filter_map(Request::signature)
            .filter(|signature| !prepared_statements.contains_key(signature))
            .collect();
        if new_signatures.is_empty() {
            return Ok(());
        }
        let client = &self.connection.client;
        let preparations = new_signatures.into_iter().map(|signature| async move {
            let statement = client.prepare_typed(&signature.sql, &signature.param_types).await?;
            Ok((signature.clone(), statement))
        });
        prepared_statements.extend(self.block_on(try_join_all(preparations))?);
        Ok(())
    }

    fn block_on<T: Send>(&self, future: impl Future<Output = SqlResult<T>> + Send) -> SqlResult<T> {
        if self.has_timed_out.get() {
            return Err(SqlError::Unreachable("the connection was lost".into()));
        }
        let result = self.connection.block_on(self.timeout, future);
        self.has_timed_out.set(matches!(result, Err(SqlError::Unreachable(_))));
        result
    }
}

impl SqlExecutor for PgSession {
    fn execute(&self, sql: &str, params: &[SqlValue]) -> SqlResult<()> {
        self.queue_statement(sql, params);
        self.flush_if_full()
    }

    fn execute_batch(&self, statement: BatchStatement, rows: Vec<OwnedParams>) -> SqlResult<()> {
        self.queue_batch(statement, rows);
        self.flush_if_full()
    }

    fn query(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()> {
        let index = self.queue_statement(sql, params);
        for row in &self.flush()?[index] {
            if visit(&SqlRow::Postgres(row))?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn stream(&self, sql: &str, params: &[SqlValue], visit: RowVisitor) -> SqlResult<()> {
        // A cursor's statements are not kept prepared, since its name is used only once.
        let cursor = format!("cursor_{}", self.next_cursor_id.replace(self.next_cursor_id.get() + 1));
        let declare_sql = format!("DECLARE {cursor} NO SCROLL CURSOR FOR {sql}");
        let fetch_sql = format!("FETCH {PAGE_ROW_COUNT} FROM {cursor}");
        let typed_params: Vec<_> = params.iter().map(|value| (value as _, to_scalar_type(value.sql_type()))).collect();
        let client = &self.connection.client;

        self.flush()?;
        self.block_on(async { Ok(client.query_typed(&declare_sql, &typed_params).await?) })?;
        loop {
            let page = self.block_on(async { Ok(client.query_typed(&fetch_sql, &[]).await?) })?;
            for row in &page {
                if visit(&SqlRow::Postgres(row))?.is_break() {
                    return Ok(());
                }
            }
            if page.len() < PAGE_ROW_COUNT {
                return Ok(());
            }
        }
    }

    fn query_batch(&self, queries: &mut [&mut dyn BatchQuery]) -> SqlResult<()> {
        let first_index = self.queue_queries(queries);
        distribute_rows(queries, &self.flush()?[first_index..])
    }

    /// The server checks its own storage.
    fn check_integrity(&self) -> SqlResult<Option<String>> {
        Ok(None)
    }
}

/// Passes each row of `results`, the responses to [`PgSession::queue_queries`], to the query and key that it is for.
pub(super) fn distribute_rows(queries: &mut [&mut dyn BatchQuery], results: &[Vec<Row>]) -> SqlResult<()> {
    let mut results = results.iter();
    for query in queries {
        if query.statement().array_sql.is_some() {
            for row in results.next().into_iter().flatten() {
                let key_number: u32 = SqlRow::Postgres(row).get(row.len() - 1)?;
                query.add_row(key_number as usize - 1, &SqlRow::Postgres(row))?;
            }
        } else {
            for (key_index, rows) in results.by_ref().take(query.keys().len()).enumerate() {
                for row in rows {
                    query.add_row(key_index, &SqlRow::Postgres(row))?;
                }
            }
        }
        query.finish();
    }
    Ok(())
}

impl Request {
    fn signature(&self) -> Option<&StatementSignature> {
        match self {
            Self::Script(_) => None,
            Self::Statement(signature, _) | Self::ArrayStatement(signature, _) => Some(signature),
        }
    }

    async fn send(
        &self,
        client: &Client,
        prepared_statements: &HashMap<StatementSignature, Statement>,
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        match self {
            Self::Script(script) => client.batch_execute(script).await.map(|()| Vec::new()),
            Self::Statement(signature, params) => {
                client.query(&prepared_statements[signature], &to_param_refs(params)).await
            }
            Self::ArrayStatement(signature, rows) => {
                let columns: Vec<Vec<_>> = (0..signature.param_types.len())
                    .map(|column_index| rows.iter().map(|row| &row[column_index]).collect())
                    .collect();
                client.query(&prepared_statements[signature], &to_param_refs(&columns)).await
            }
        }
    }
}

fn to_param_refs<T: ToSql + Sync>(values: &[T]) -> Vec<&(dyn ToSql + Sync)> {
    values.iter().map(|value| value as _).collect()
}
