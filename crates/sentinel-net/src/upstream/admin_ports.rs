//! Refuses agents' connections to the owner's admin ports, whatever the policy allows and however they are routed.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use sentinel_config::liveness::{
    LivenessLocks, format_admin_endpoint_lock_name, format_admin_port_lock_name, format_fleet_port_lock_name,
};
use sentinel_core::{
    host::{HostPort, address::classify_private_address},
    refusal::{Refusal, RefusalCode},
};

/// Refuses `endpoint` if it is an admin port that is registered in `locks`. `addresses` are those that it resolves to,
/// and are empty if it does not resolve on this machine.
pub(super) fn check_destination(
    locks: &LivenessLocks,
    endpoint: &HostPort,
    addresses: &[SocketAddr],
) -> Result<(), Refusal> {
    // Only an address of this machine can be bound.
    let is_local_address = |ip| UdpSocket::bind((ip, 0)).is_ok();
    if is_admin_destination(locks, endpoint, addresses, is_local_address) {
        return Err(RefusalCode::AdminPort.with_message(format!("{endpoint} is the owner's admin port.")));
    }
    Ok(())
}

fn is_admin_destination(
    locks: &LivenessLocks,
    endpoint: &HostPort,
    addresses: &[SocketAddr],
    is_local_address: impl Fn(IpAddr) -> bool,
) -> bool {
    // A fleet is a group of proxies that share one ledger. Its other members hold no locks on this machine, but they
    // use the same admin port number.
    let is_fleet_port = |port| locks.is_held(&format_fleet_port_lock_name(port));
    let is_admin_address = |address: &SocketAddr| {
        let ip = address.ip().to_canonical();
        let port = address.port();
        locks.is_held(&format_admin_port_lock_name(port))
            && (is_local_address(ip) || (classify_private_address(ip).is_some() && is_fleet_port(port)))
    };
    // A name that only a parent proxy can resolve may also belong to a proxy of the fleet.
    let may_be_unresolved_peer = addresses.is_empty() && is_fleet_port(endpoint.port);
    may_be_unresolved_peer
        || addresses.iter().any(is_admin_address)
        || locks.is_held(&format_admin_endpoint_lock_name(endpoint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_fleet_port_number_on_private_networks() {
        let directory = tempfile::tempdir().unwrap();
        let locks = LivenessLocks(directory.path().into());
        let is_refused = |endpoint: &str, address: Option<&str>| {
            let addresses: Vec<_> = address.iter().map(|address| address.parse().unwrap()).collect();
            is_admin_destination(&locks, &endpoint.parse().unwrap(), &addresses, |ip| ip.is_loopback())
        };
        let classify_cases = || {
            [
                is_refused("own.test:80", Some("[::ffff:127.0.0.1]:4317")),
                is_refused("pod.test:4317", Some("10.1.2.3:4317")),
                is_refused("pod.test:4317", None),
                is_refused("ADMIN.test.:443", None),
                is_refused("pod.test:8080", Some("10.1.2.3:8080")),
                is_refused("public.test:4317", Some("93.184.216.34:4317")),
            ]
        };
        assert_eq!(classify_cases(), [false; 6]);

        let _port_lock = locks.acquire(&format_admin_port_lock_name(4317)).unwrap();
        assert_eq!(classify_cases(), [true, false, false, false, false, false]);

        let _fleet_lock = locks.acquire(&format_fleet_port_lock_name(4317)).unwrap();
        let endpoint = "admin.test:443".parse().unwrap();
        let _endpoint_lock = locks.acquire(&format_admin_endpoint_lock_name(&endpoint)).unwrap();
        assert_eq!(classify_cases(), [true, true, true, true, false, false]);
    }
}
