//! Randomness from the operating system, for keys, tokens and ids.

/// Returns `N` cryptographically secure random bytes. Panics if the operating system provides none.
pub fn generate_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}

/// Returns `N` random bytes as `2 * N` hex digits.
pub fn generate_hex<const N: usize>() -> String {
    alloy_primitives::hex::encode(generate_bytes::<N>())
}
