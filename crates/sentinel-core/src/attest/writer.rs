//! Streams a bundle with one item per line. The header comes last, because the root is known only after the last item.

use std::io::{self, Write};

use jiff::Timestamp;

use super::{BundleFormat, BundleHeader, BundleItem, BundleTimeRange, item::hash_item, merkle_tree::MerkleTree};
use crate::payment::evm::EvmSigner;

/// Writes a bundle incrementally to `W`.
pub struct BundleWriter<W> {
    output: W,
    tree: MerkleTree,
}

impl<W: Write> BundleWriter<W> {
    /// Writes the start of a bundle to `output`.
    pub fn new(mut output: W) -> io::Result<Self> {
        write!(output, "{{\"format\":{},\"items\":[", serde_json::to_string(&BundleFormat::Bundle)?)?;
        Ok(Self { output, tree: MerkleTree::default() })
    }

    /// Appends `item`. `salt` must be random, or the sibling hashes in a proof could be brute-forced from likely
    /// payments.
    pub fn write_item(&mut self, mut item: BundleItem, salt: [u8; 16]) -> io::Result<()> {
        item.set_salt(salt);
        let json = item.to_canonical_json();
        self.output.write_all(if self.tree.leaf_count() == 0 { b"\n" } else { b",\n" })?;
        self.tree.push(hash_item(&json)).map_err(io::Error::other)?;
        self.output.write_all(&json)
    }

    /// Writes and returns the header, with `now` as its creation time. It is signed if `signing_key` is set.
    pub fn finish(
        mut self,
        BundleTimeRange { since, until }: BundleTimeRange,
        now: Timestamp,
        signing_key: Option<&EvmSigner>,
    ) -> io::Result<BundleHeader> {
        let item_count = self.tree.leaf_count();
        let merkle_root = self.tree.compute_root();
        let mut header =
            BundleHeader { created_at: now, since, until, item_count, merkle_root, signer: None, signature: None };
        if let Some(signing_key) = signing_key {
            header.sign(signing_key);
        }
        writeln!(self.output, "\n],\"header\":{}}}", serde_json::to_string(&header)?)?;
        self.output.flush()?;
        Ok(header)
    }
}
