//! Recognizes the DNS names of the local machine. Each function expects a lowercase name without a trailing dot.
//!
//! The two definitions are not interchangeable. A resolver may send a subdomain of `localhost` to a DNS server, which
//! can answer with any address, so only the exact name may be trusted as local.

/// Returns whether `name` is exactly `localhost`. Use this where a match relaxes a check, such as requiring TLS.
pub fn is_exact_localhost(name: &str) -> bool {
    name == "localhost"
}

/// Returns whether `name` is `localhost` or a subdomain of it (RFC 6761, section 6.3). Use this to resolve a name, or
/// to predict what it resolves to.
pub fn is_localhost_or_subdomain(name: &str) -> bool {
    is_exact_localhost(name) || name.ends_with(".localhost")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinguishes_exact_name_from_subdomains() {
        let cases = [
            ("localhost", true, true),
            ("app.localhost", false, true),
            ("a.b.localhost", false, true),
            ("notlocalhost", false, false),
            ("localhost.example", false, false),
            ("127.0.0.1", false, false),
            ("", false, false),
        ];
        for (name, is_exact, is_in_domain) in cases {
            assert_eq!(is_exact_localhost(name), is_exact, "{name}");
            assert_eq!(is_localhost_or_subdomain(name), is_in_domain, "{name}");
        }
    }
}
