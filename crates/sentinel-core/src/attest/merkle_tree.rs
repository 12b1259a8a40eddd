//! The RFC 6962 Merkle tree. Leaves and inner nodes are hashed with different prefixes, so one cannot be substituted
//! for the other.

use alloy_primitives::B256;
use ct_merkle::{InclusionProof, RootHash, mem_backed_tree::MemoryBackedTree};
use sha2::Sha256;

use super::MAX_BUNDLE_ITEMS;

/// An append-only, in-memory Merkle tree.
#[derive(Default)]
pub(crate) struct MerkleTree<Entry: AsRef<[u8]> = B256>(MemoryBackedTree<Sha256, Entry>);

/// The tree already has the maximum number of leaves.
#[derive(Debug, thiserror::Error)]
#[error("a bundle holds at most {MAX_BUNDLE_ITEMS} items")]
pub(crate) struct TooManyItems;

impl<Entry: AsRef<[u8]>> MerkleTree<Entry> {
    pub(crate) fn push(&mut self, entry: Entry) -> Result<(), TooManyItems> {
        if self.leaf_count() == MAX_BUNDLE_ITEMS {
            return Err(TooManyItems);
        }
        self.0.push(entry);
        Ok(())
    }

    pub(crate) fn leaf_count(&self) -> u64 {
        self.0.len()
    }

    pub(crate) fn compute_root(&self) -> B256 {
        B256::from_slice(self.0.root().as_bytes())
    }

    /// Returns the audit path of the leaf at `index`, which must exist.
    pub(crate) fn compute_audit_path(&self, index: u64) -> Vec<B256> {
        self.0.prove_inclusion(index as usize).as_bytes().chunks(B256::len_bytes()).map(B256::from_slice).collect()
    }
}

/// Returns whether `path` proves that `entry` is at `index` in the tree with `root` and `size` leaves.
pub(crate) fn verify_inclusion(root: B256, size: u64, index: u64, entry: &[u8], path: &[B256]) -> bool {
    let path = InclusionProof::from_bytes(path.iter().flat_map(|hash| hash.0).collect());
    // The library's arithmetic overflows on a size near 2^63.
    size <= MAX_BUNDLE_ITEMS
        && RootHash::<Sha256>::new(root.0.into(), size).verify_inclusion(&entry, index, &path).is_ok()
}

#[cfg(test)]
mod tests {
    use alloy_primitives::hex;

    use super::*;

    /// The Certificate Transparency test vectors: each entry, with the root after it is appended.
    const RFC_6962_TEST_VECTORS: [(&str, &str); 8] = [
        ("", "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d"),
        ("00", "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125"),
        ("10", "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77"),
        ("2021", "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7"),
        ("3031", "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4"),
        ("40414243", "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef"),
        ("5051525354555657", "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c"),
        ("606162636465666768696a6b6c6d6e6f", "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328"),
    ];
    const SIXTH_LEAF_AUDIT_PATH: [&str; 3] = [
        "bc1a0643b12e4d2d7c77918f44e0f4f79a838b6cf9ec5b5c283e1f4d88599e6b",
        "ca854ea128ed050b41b35ffc1b87b8eb2bde461e9e3b5596ece6b9d5975a0ae0",
        "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    ];

    #[test]
    fn matches_rfc_6962_test_vectors() {
        let mut tree = MerkleTree::<Vec<u8>>::default();
        assert_eq!(
            hex::encode(tree.compute_root()),
            "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
        );
        for (entry, root) in RFC_6962_TEST_VECTORS {
            tree.push(hex::decode(entry).unwrap()).unwrap();
            assert_eq!(hex::encode(tree.compute_root()), root);
        }
        let path = tree.compute_audit_path(5);
        assert_eq!(path.iter().map(hex::encode).collect::<Vec<_>>(), SIXTH_LEAF_AUDIT_PATH);
        let is_included = |size, index| verify_inclusion(tree.compute_root(), size, index, b"@ABC", &path);
        assert!(is_included(8, 5) && !is_included(8, 4) && !is_included(0, 0) && !is_included(u64::MAX, u64::MAX - 1));
    }
}
