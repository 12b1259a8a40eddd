//! The client of the control socket, for processes inside a run.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use super::{ControlEnvelope, ControlRequest, ControlResponse, MAX_LINE_BYTES};
use crate::environment::RUN_VARIABLE;

/// How long a blocking connection waits for a response.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// The reason that a control request returned no result. `Display` includes the cause.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// The request could not be sent, or no valid response arrived.
    #[error(
        "this is inside `sentinel run`, whose proxy does not answer ({0}); if that run has ended, unset {RUN_VARIABLE}"
    )]
    Unreachable(io::Error),
    /// The outer proxy rejected the request with this message.
    #[error("{0}")]
    Rejected(String),
}

impl From<io::Error> for ControlError {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

/// The address and token of the run that this process is inside.
#[derive(Clone)]
pub struct ControlClient {
    /// `None` if the run's variable is malformed.
    address: Option<SocketAddr>,
    token: Option<String>,
}

impl ControlClient {
    /// Returns a client if this process is inside a run. A sandbox is detected even if the environment was cleared.
    pub fn detect() -> Option<Self> {
        let variable = env::var(RUN_VARIABLE).unwrap_or_default();
        let is_sandboxed = sentinel_sandbox::is_sandboxed();
        if variable.is_empty() && !is_sandboxed {
            return None;
        }
        let (token, address) = variable.split_once('@').unwrap_or_default();
        Some(Self {
            address: if is_sandboxed { Some(sentinel_sandbox::CONTROL_ADDRESS.into()) } else { address.parse().ok() },
            // A nested run that was started without a token passes on an empty one.
            token: (!token.is_empty()).then(|| token.to_owned()),
        })
    }

    /// Opens a connection for synchronous code.
    pub fn connect_blocking(&self) -> Result<BlockingControlConnection, ControlError> {
        let tcp = TcpStream::connect(self.get_address()?)?;
        tcp.set_read_timeout(Some(READ_TIMEOUT))?;
        Ok(BlockingControlConnection { stream: BufReader::new(tcp), token: self.token.clone() })
    }

    /// Opens a connection for asynchronous code.
    pub async fn connect(&self) -> Result<ControlConnection, ControlError> {
        let tcp = tokio::net::TcpStream::connect(self.get_address()?).await?;
        Ok(ControlConnection { stream: tokio::io::BufReader::new(tcp), token: self.token.clone() })
    }

    fn get_address(&self) -> io::Result<SocketAddr> {
        self.address.ok_or_else(|| io::Error::other("its address is not valid"))
    }
}

/// A synchronous connection, with a timeout on each response.
pub struct BlockingControlConnection {
    stream: BufReader<TcpStream>,
    token: Option<String>,
}

impl BlockingControlConnection {
    /// Sends `request`, and returns its result as a `T`.
    pub fn send_request<T: DeserializeOwned>(&mut self, request: ControlRequest) -> Result<T, ControlError> {
        self.stream.get_mut().write_all(encode_request(self.token.clone(), request)?.as_bytes())?;
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        decode_response(&line)
    }
}

/// An asynchronous connection. It has no timeout, because a payment may wait for the owner's approval.
pub struct ControlConnection {
    stream: tokio::io::BufReader<tokio::net::TcpStream>,
    token: Option<String>,
}

impl ControlConnection {
    /// Sends `request`, and returns its result as a `T`.
    pub async fn send_request<T: DeserializeOwned>(&mut self, request: ControlRequest) -> Result<T, ControlError> {
        self.stream.write_all(encode_request(self.token.clone(), request)?.as_bytes()).await?;
        let mut line = String::new();
        self.stream.read_line(&mut line).await?;
        decode_response(&line)
    }
}

fn encode_request(token: Option<String>, request: ControlRequest) -> io::Result<String> {
    let line = serde_json::to_string(&ControlEnvelope { token, request })? + "\n";
    if line.len() as u64 > MAX_LINE_BYTES {
        return Err(io::Error::other(format!("the request exceeds the limit of {} KiB", MAX_LINE_BYTES >> 10)));
    }
    Ok(line)
}

fn decode_response<T: DeserializeOwned>(line: &str) -> Result<T, ControlError> {
    let response: ControlResponse = serde_json::from_str(line).map_err(io::Error::from)?;
    let result = response.map_err(ControlError::Rejected)?;
    Ok(serde_json::from_value(result).map_err(io::Error::from)?)
}
