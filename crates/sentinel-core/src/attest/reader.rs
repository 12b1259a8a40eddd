//! Parses and verifies a bundle or a proof in one pass, retaining only the hash of each item.
//!
//! Whitespace and key order are ignored. Unknown and duplicate keys are rejected, because no hash covers them.

use std::{
    cell::Cell,
    fmt,
    io::{self, BufReader, Read},
};

use alloy_primitives::{Address, B256};
use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor},
};

use super::{
    BundleFormat, BundleHeader, BundleInclusionProof, BundleItem, BundleVerificationError,
    item::hash_item,
    merkle_tree::{MerkleTree, verify_inclusion},
};

/// The most bytes that may be read without completing an item. A typical item is under a kilobyte.
const MAX_ITEM_BYTES: usize = 1 << 20;
const MAX_ERROR_CHARS: usize = 200;

/// The reason that [`read_bundle`] failed.
#[derive(Debug, thiserror::Error)]
pub enum BundleReadError {
    /// The source could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The document is malformed or fails verification.
    #[error(transparent)]
    Verification(#[from] BundleVerificationError),
}

/// A bundle or proof whose items match its header, and whose signature, if any, is valid.
pub struct VerifiedBundle {
    /// Whether the document is a bundle or a proof.
    pub format: BundleFormat,
    /// The verified header.
    pub header: BundleHeader,
    tree: MerkleTree,
}

impl VerifiedBundle {
    /// Returns the proof for the `item` that [`read_bundle`] reported at `index`. Returns `None` if `index` is out of
    /// range or the document is itself a proof.
    pub fn build_inclusion_proof(&self, index: u64, item: BundleItem) -> Option<BundleInclusionProof> {
        if index >= self.tree.leaf_count() {
            return None;
        }
        let path = self.tree.compute_audit_path(index);
        Some(BundleInclusionProof { format: BundleFormat::Proof, item, index, path, header: self.header.clone() })
    }
}

/// Reads a bundle or a proof from `source` and verifies it, requiring a signature by `required_signer` if that is set.
///
/// `on_item` receives each item with its index. The items are unverified until this function returns `Ok`.
pub fn read_bundle(
    source: impl Read,
    required_signer: Option<Address>,
    mut on_item: impl FnMut(u64, BundleItem),
) -> Result<VerifiedBundle, BundleReadError> {
    let (fields, tree) = parse_document(source, &mut on_item)?;
    let BundleFields { format: Some(format), header: Some(header), items, item, index, path } = fields else {
        return Err(build_malformed_error("it needs a format and a header").into());
    };

    match (format, items, item, index, path) {
        (BundleFormat::Bundle, Some(()), None, None, None) => verify_tree(&tree, &header)?,
        (BundleFormat::Proof, None, Some(item), Some(index), Some(path)) => {
            let item_hash = hash_item(&item.to_canonical_json());
            if !verify_inclusion(header.merkle_root, header.item_count, index, item_hash.as_slice(), &path) {
                return Err(BundleVerificationError::InvalidMerklePath.into());
            }
            on_item(index, item);
        }
        _ => {
            let reason = "a bundle has items, and a proof has an item, an index and a path";
            return Err(build_malformed_error(reason).into());
        }
    }

    header.verify_signature(required_signer)?;
    Ok(VerifiedBundle { format, header, tree })
}

/// Parses `source`, and returns its top-level fields with the Merkle tree of its `items`.
fn parse_document(
    source: impl Read,
    on_item: &mut dyn FnMut(u64, BundleItem),
) -> Result<(BundleFields, MerkleTree), BundleReadError> {
    let remaining_bytes = &Cell::new(MAX_ITEM_BYTES);
    let mut items_visitor = BundleItemsVisitor { tree: MerkleTree::default(), remaining_bytes, on_item };
    let source = ByteLimitedReader { inner: strip_byte_order_mark(source)?, remaining_bytes };
    let mut deserializer = serde_json::Deserializer::from_reader(BufReader::new(source));

    let fields = deserializer.deserialize_map(BundleVisitor(&mut items_visitor)).map_err(convert_json_error)?;
    deserializer.end().map_err(convert_json_error)?;
    Ok((fields, items_visitor.tree))
}

/// Separates I/O failures from syntax errors and from the size limit of [`ByteLimitedReader`].
fn convert_json_error(error: serde_json::Error) -> BundleReadError {
    match error.io_error_kind() {
        None | Some(io::ErrorKind::FileTooLarge) => build_malformed_error(&error.to_string()).into(),
        Some(_) => BundleReadError::Io(error.into()),
    }
}

fn verify_tree(tree: &MerkleTree, header: &BundleHeader) -> Result<(), BundleVerificationError> {
    if tree.leaf_count() != header.item_count {
        return Err(BundleVerificationError::ItemCountMismatch {
            actual: tree.leaf_count(),
            expected: header.item_count,
        });
    }
    if tree.compute_root() != header.merkle_root {
        return Err(BundleVerificationError::MerkleRootMismatch);
    }
    Ok(())
}

fn build_malformed_error(cause: &str) -> BundleVerificationError {
    BundleVerificationError::Malformed(escape_unprintable(truncate_chars(cause, MAX_ERROR_CHARS)))
}

/// Skips a UTF-8 byte order mark, and rejects a UTF-16 one.
fn strip_byte_order_mark(mut source: impl Read) -> Result<impl Read, BundleReadError> {
    let mut prefix = Vec::new();
    source.by_ref().take(3).read_to_end(&mut prefix)?;
    match prefix[..] {
        [0xef, 0xbb, 0xbf] => prefix.clear(),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(build_malformed_error("it is UTF-16; save it as UTF-8").into());
        }
        _ => {}
    }
    Ok(io::Cursor::new(prefix).chain(source))
}

/// Fails when `remaining_bytes` is exhausted. The file size is unlimited, so this prevents one huge string from
/// exhausting memory.
struct ByteLimitedReader<'a, R> {
    inner: R,
    remaining_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for ByteLimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let build_limit_error = || io::Error::new(io::ErrorKind::FileTooLarge, "an item or field is longer than 1 MiB");
        self.remaining_bytes.set(self.remaining_bytes.get().checked_sub(count).ok_or_else(build_limit_error)?);
        Ok(count)
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum BundleFieldKey {
    Format,
    Header,
    Items,
    Item,
    Index,
    Path,
}

#[derive(Default)]
struct BundleFields {
    format: Option<BundleFormat>,
    header: Option<BundleHeader>,
    /// Set if `items` was present. The items themselves are streamed to the callback.
    items: Option<()>,
    item: Option<BundleItem>,
    index: Option<u64>,
    path: Option<Vec<B256>>,
}

struct BundleVisitor<'a, 'b>(&'a mut BundleItemsVisitor<'b>);

impl<'de> Visitor<'de> for BundleVisitor<'_, '_> {
    type Value = BundleFields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<BundleFields, A::Error> {
        let mut fields = BundleFields::default();
        while let Some(key) = map.next_key()? {
            let is_duplicate = match key {
                BundleFieldKey::Format => fields.format.replace(map.next_value()?).is_some(),
                BundleFieldKey::Header => fields.header.replace(map.next_value()?).is_some(),
                BundleFieldKey::Items => fields.items.replace(map.next_value_seed(&mut *self.0)?).is_some(),
                BundleFieldKey::Item => fields.item.replace(map.next_value()?).is_some(),
                BundleFieldKey::Index => fields.index.replace(map.next_value()?).is_some(),
                BundleFieldKey::Path => fields.path.replace(map.next_value()?).is_some(),
            };
            if is_duplicate {
                return Err(Error::custom("duplicate top-level key"));
            }
        }
        Ok(fields)
    }
}

/// Hashes each item into `tree`, resets the read limit, and passes the item to `on_item`.
struct BundleItemsVisitor<'a> {
    tree: MerkleTree,
    remaining_bytes: &'a Cell<usize>,
    on_item: &'a mut dyn FnMut(u64, BundleItem),
}

impl<'de> DeserializeSeed<'de> for &mut BundleItemsVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for &mut BundleItemsVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<(), A::Error> {
        while let Some(item) = sequence.next_element::<BundleItem>()? {
            let index = self.tree.leaf_count();
            self.tree.push(hash_item(&item.to_canonical_json())).map_err(Error::custom)?;
            self.remaining_bytes.set(MAX_ITEM_BYTES);
            (self.on_item)(index, item);
        }
        Ok(())
    }
}
