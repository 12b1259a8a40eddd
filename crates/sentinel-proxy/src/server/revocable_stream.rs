//! The upstream side of a relay, which fails once a policy edit revokes its access.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use sentinel_config::ResolvedConfig;
use sentinel_core::{
    host::Host,
    policy::{AgentName, Policy},
};
use sentinel_net::transport::AsyncIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::ProxyServer;

/// A stream that rechecks its access at the first read or write after each policy edit, because a relay has no
/// requests at which the rules could be applied.
pub(super) struct RevocableStream<T> {
    io: T,
    proxy: Arc<ProxyServer>,
    /// The latest policy that is known to allow the stream.
    authorizing_config: Arc<ResolvedConfig>,
    agent: AgentName,
    host: Host,
}

impl<T: AsyncIo> RevocableStream<T> {
    /// Wraps `io`, a connection from `agent` to `host` that `authorizing_config` allows.
    pub(super) fn new_boxed(
        io: T,
        proxy: &Arc<ProxyServer>,
        authorizing_config: &Arc<ResolvedConfig>,
        agent: &AgentName,
        host: &Host,
    ) -> Box<dyn AsyncIo> {
        Box::new(Self {
            io,
            proxy: proxy.clone(),
            authorizing_config: authorizing_config.clone(),
            agent: agent.clone(),
            host: host.clone(),
        })
    }

    /// Returns the inner stream, or an error if the current policy no longer allows it.
    fn check_access(&mut self) -> io::Result<Pin<&mut T>> {
        let current_config = self.proxy.admission.policy.current();
        if !Arc::ptr_eq(&current_config, &self.authorizing_config) {
            if !self.is_still_allowed(&self.authorizing_config.policy, &current_config.policy) {
                let Self { agent, host, .. } = self;
                tracing::info!(event = "relay_ended", %agent, %host, "closed {agent} -> {host}  no longer allowed");
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            self.authorizing_config = Arc::clone(&current_config);
        }
        Ok(Pin::new(&mut self.io))
    }

    fn is_still_allowed(&self, old_policy: &Policy, new_policy: &Policy) -> bool {
        let [old_token, new_token] = [old_policy, new_policy]
            .map(|policy| policy.agents.get(&self.agent).and_then(|agent| agent.token.as_ref()));
        if old_token != new_token || old_policy.agents.is_empty() != new_policy.agents.is_empty() {
            return false;
        }
        if old_policy.network.tunnel.matches_host(&self.host) && !new_policy.network.tunnel.matches_host(&self.host) {
            return false;
        }
        // A host that the owner allowed on the command line may have been refused by the old rules too.
        let new_verdict = new_policy.network.check_host(&self.host);
        new_verdict.is_ok() || new_verdict == old_policy.network.check_host(&self.host)
    }
}

impl<T: AsyncIo> AsyncRead for RevocableStream<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.check_access()?.poll_read(cx, buffer)
    }
}

impl<T: AsyncIo> AsyncWrite for RevocableStream<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.check_access()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
