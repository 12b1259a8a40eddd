//! Which client addresses may connect. This is fixed at startup, so that no edit to the policy can widen it.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use sentinel_core::policy::Policy;
use sentinel_util::text::quote_untrusted;

/// The clients that one listener serves.
#[derive(Default)]
pub struct ClientAccessPolicy {
    /// If this is empty, any address may connect.
    networks: Vec<ClientNetwork>,
    /// Whether the policy listed agents at startup. Removing them then does not open the proxy to other machines.
    requires_authentication: bool,
}

/// The error for a listener beyond loopback that has neither agents nor allowed networks.
#[derive(Debug, thiserror::Error)]
#[error("on {0} anyone who can connect could use the proxy")]
pub struct UnrestrictedListenerError(SocketAddr);

impl ClientAccessPolicy {
    /// Creates the policy of a listener on `address` that allows `networks`, and fails if nothing would restrict it.
    pub fn for_listener(
        address: SocketAddr,
        networks: Vec<ClientNetwork>,
        policy: &Policy,
    ) -> Result<Self, UnrestrictedListenerError> {
        let requires_authentication = !policy.agents.is_empty();
        if !address.ip().to_canonical().is_loopback() && !requires_authentication && networks.is_empty() {
            return Err(UnrestrictedListenerError(address));
        }
        Ok(Self { networks, requires_authentication })
    }

    /// Returns whether `peer` may connect.
    pub(super) fn is_allowed(&self, peer: IpAddr) -> bool {
        self.networks.is_empty() || self.is_listed(peer)
    }

    /// Returns whether `peer` is served without a token while the policy lists no agents.
    pub(super) fn is_trusted(&self, peer: IpAddr) -> bool {
        peer.to_canonical().is_loopback() || (!self.requires_authentication && self.is_listed(peer))
    }

    fn is_listed(&self, peer: IpAddr) -> bool {
        self.networks.iter().any(|network| network.0.contains(&peer.to_canonical()))
    }
}

/// A CIDR block or a single address.
#[derive(Clone, Copy, Debug)]
pub struct ClientNetwork(IpNet);

/// The error for text that is not a [`ClientNetwork`].
#[derive(Debug, thiserror::Error)]
#[error("{} is neither an address nor a CIDR, such as 10.0.0.0/24", quote_untrusted(.0))]
pub struct InvalidClientNetworkError(String);

impl FromStr for ClientNetwork {
    type Err = InvalidClientNetworkError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(network) = text.trim().parse() {
            return Ok(Self(network));
        }
        let address: IpAddr = text.trim().parse().map_err(|_| InvalidClientNetworkError(text.to_owned()))?;
        Ok(Self(address.to_canonical().into()))
    }
}

#[cfg(test)]
mod tests {
    use sentinel_core::testing::parse_policy;

    use super::*;

    #[test]
    fn requires_a_listed_address_or_authentication_or_both() {
        const AGENT_POLICY: &str = "agents.a.token = 't'";
        // The expected pair is whether the peer may connect, and whether it is served while the policy has no agents.
        for (networks, policy, peer, expected) in [
            ("10.1.0.0/16 fd00::/8", "", "10.1.2.3", (true, true)),
            ("10.1.0.0/16 fd00::/8", "", "::ffff:10.1.2.3", (true, true)),
            ("10.1.0.0/16 fd00::/8", "", "fd00::1", (true, true)),
            ("10.1.0.0/16", "", "10.2.0.1", (false, false)),
            ("10.1.2.3", "", "10.1.2.4", (false, false)),
            ("10.1.0.0/16", AGENT_POLICY, "10.1.2.3", (true, false)),
            ("10.1.0.0/16", AGENT_POLICY, "10.2.0.1", (false, false)),
            ("", AGENT_POLICY, "10.1.2.3", (true, false)),
        ] {
            let allowed_networks = networks.split_whitespace().map(|network| network.parse().unwrap()).collect();
            let address = "[::]:1".parse().unwrap();
            let access = ClientAccessPolicy::for_listener(address, allowed_networks, &parse_policy(policy)).unwrap();
            let ip = peer.parse().unwrap();
            assert_eq!((access.is_allowed(ip), access.is_trusted(ip)), expected, "{peer} with {networks} {policy}");
        }
    }
}
