//! Case-insensitive search for hundreds of keywords in one pass.
//!
//! The SIMD searcher of `aho-corasick` supports only a few dozen patterns, and its automaton processes one byte at a
//! time. This searcher instead hashes the trigram at every second offset. Each keyword is indexed under two adjacent
//! trigrams, so one of them is examined at any alignment. A second filter checks the following byte.

use super::{iter_set_bits, pad_with_zeros};

pub(crate) const MIN_KEYWORD_BYTES: usize = 3;
const BLOCK_BYTES: usize = 128;
/// The bytes of source code in descending frequency. A keyword is indexed under its rarest trigrams.
const BYTES_BY_FREQUENCY: &[u8] = b" et_rasino0lc,dupxfm/1.2(b)g:h34v68y5-79=wk";
const FINE_FILTER_BITS: u32 = 14;

/// The number of coarse filter slots that share one chain of entries.
const SLOTS_PER_CHAIN: usize = 16;
/// The bit that distinguishes lowercase from uppercase ASCII, in each byte of a trigram.
const CASE_FOLD_MASK: u32 = 0x20_2020;

/// An index of keywords, each with a caller-defined ID.
pub(crate) struct KeywordSearcher {
    /// Contains 1 at the hash of each indexed trigram, and 0 elsewhere.
    coarse_filter: Box<[u8; 1 << 16]>,
    /// Indexed by a second hash of each trigram. Bit `n` is set if the next byte can equal `n` modulo 8.
    fine_filter: Box<[u8; 1 << FINE_FILTER_BITS]>,
    entries: Vec<TrigramEntry>,
    /// The one-based index in `entries` of the first entry of each chain, or 0 for an empty chain.
    chain_heads: Box<[u32; 1 << 12]>,
    keywords: Vec<(Box<[u8]>, usize)>,
}

struct TrigramEntry {
    trigram: u32,
    keyword_index: u32,
    /// The start of the keyword relative to the trigram.
    keyword_offset: i32,
    /// The one-based index of the next entry in the chain, or 0 at its end.
    next_entry: u32,
}

impl KeywordSearcher {
    /// Indexes `keywords`, given as pairs of a keyword and its ID. Each must have at least [`MIN_KEYWORD_BYTES`] bytes.
    pub(crate) fn new<'a>(keywords: impl Iterator<Item = (&'a str, usize)>) -> Self {
        let keywords: Vec<(Box<[u8]>, _)> = keywords.map(|(keyword, id)| (keyword.as_bytes().into(), id)).collect();
        let mut entries: Vec<_> =
            keywords.iter().zip(0..).flat_map(|((bytes, _), index)| build_trigram_entries(bytes, index)).collect();
        let mut coarse_filter = allocate_zeroed_array();
        let mut fine_filter = allocate_zeroed_array();
        let mut chain_heads = allocate_zeroed_array();
        for (entry, entry_number) in entries.iter_mut().zip(1..) {
            entry.next_entry =
                std::mem::replace(&mut chain_heads[compute_coarse_slot(entry.trigram) / SLOTS_PER_CHAIN], entry_number);
            let next_byte = keywords[entry.keyword_index as usize].0.get((3 - entry.keyword_offset) as usize);
            coarse_filter[compute_coarse_slot(entry.trigram)] = 1;
            fine_filter[compute_fine_slot(entry.trigram)] |= next_byte.map_or(u8::MAX, |byte| 1 << (byte % 8));
        }
        Self { coarse_filter, fine_filter, entries, chain_heads, keywords }
    }

    /// Calls `on_match` with the ID and start offset of each keyword in `text`. Matches on earlier lines are reported
    /// first.
    pub(crate) fn for_each_match(&self, text: &[u8], mut on_match: impl FnMut(usize, usize)) {
        for start in (0..text.len()).step_by(BLOCK_BYTES) {
            let candidates = match text[start..].first_chunk() {
                Some(block) => self.prefilter_block(block),
                None => self.prefilter_block(&pad_with_zeros(&text[start..])),
            };
            for step in iter_set_bits(candidates) {
                self.for_each_match_at(text, start + 2 * step, &mut on_match);
            }
        }
    }

    /// Returns a bit for each even offset in `block` at which both filters indicate a possible keyword.
    #[inline(never)]
    fn prefilter_block(&self, block: &[u8; BLOCK_BYTES + 2]) -> u64 {
        let load_four_bytes = |step: usize| u32::from_le_bytes(pad_with_zeros(&block[2 * step..2 * step + 4]));
        let mut coarse_hits = 0;
        for group in (0..8).rev() {
            let mut bits = 0;
            for step in (0..8).rev() {
                bits = bits * 2 + u64::from(self.coarse_filter[compute_coarse_slot(load_four_bytes(group * 8 + step))]);
            }
            coarse_hits = coarse_hits << 8 | bits;
        }
        let get_fine_bit =
            |four_bytes: u32| (self.fine_filter[compute_fine_slot(four_bytes)] >> ((four_bytes >> 24) % 8)) & 1;
        iter_set_bits(coarse_hits)
            .fold(0, |candidates, step| candidates | u64::from(get_fine_bit(load_four_bytes(step))) << step)
    }

    /// Calls `on_match` for each keyword that is indexed under the trigram at `offset` and matches in full.
    fn for_each_match_at(&self, text: &[u8], offset: usize, on_match: &mut impl FnMut(usize, usize)) {
        let trigram = pack_trigram(pad_with_zeros(text.get(offset..).unwrap_or_default()));
        let get_entry = |entry_number: u32| self.entries.get((entry_number as usize).wrapping_sub(1));
        let first_entry = get_entry(self.chain_heads[compute_coarse_slot(trigram) / SLOTS_PER_CHAIN]);
        let chain = std::iter::successors(first_entry, |entry| get_entry(entry.next_entry));
        for entry in chain.filter(|entry| entry.trigram == trigram) {
            let (keyword, id) = &self.keywords[entry.keyword_index as usize];
            let Some(start) = offset.checked_add_signed(entry.keyword_offset as isize) else { continue };
            if text.get(start..start + keyword.len()).is_some_and(|candidate| candidate.eq_ignore_ascii_case(keyword)) {
                on_match(*id, start);
            }
        }
    }
}

/// Returns the index entries for `keyword`. A three-byte keyword has only one trigram, so it is also indexed under each
/// trigram that starts one byte earlier.
fn build_trigram_entries(keyword: &[u8], keyword_index: u32) -> Vec<TrigramEntry> {
    let build_entry = |trigram, keyword_offset| TrigramEntry {
        trigram: pack_trigram(trigram),
        keyword_index,
        keyword_offset,
        next_entry: 0,
    };
    let get_rarity =
        |byte: &u8| memchr::memchr(byte.to_ascii_lowercase(), BYTES_BY_FREQUENCY).unwrap_or(BYTES_BY_FREQUENCY.len());
    // With a five-byte window, both trigrams have a known next byte for the fine filter.
    let rarest = keyword
        .windows(keyword.len().clamp(4, 5))
        .zip(0..)
        .max_by_key(|(window, _)| window.iter().map(get_rarity).sum::<usize>());
    if let Some((window, offset)) = rarest {
        return vec![
            build_entry(pad_with_zeros(window), -offset),
            build_entry(pad_with_zeros(&window[1..]), -offset - 1),
        ];
    }
    let [first, second, third] = pad_with_zeros(keyword);
    let preceding_entries =
        (0..=u8::MAX).filter(|byte| byte & 0x20 != 0).map(|byte| build_entry([byte, first, second], 1));
    preceding_entries.chain([build_entry([first, second, third], 0)]).collect()
}

/// Packs three bytes into an integer, folding case.
fn pack_trigram([first, second, third]: [u8; 3]) -> u32 {
    u32::from_le_bytes([first, second, third, 0]) | CASE_FOLD_MASK
}

/// Hashes the first three of `four_bytes`. The low byte of the multiplier is zero, which discards the fourth.
#[inline(always)]
fn compute_coarse_slot(four_bytes: u32) -> usize {
    ((four_bytes | CASE_FOLD_MASK).wrapping_mul(0x85eb_cb00) >> 16) as usize
}

/// Like [`compute_coarse_slot`], with an independent multiplier.
#[inline(always)]
fn compute_fine_slot(four_bytes: u32) -> usize {
    ((four_bytes | CASE_FOLD_MASK).wrapping_mul(0xc2b2_af00) >> (32 - FINE_FILTER_BITS)) as usize
}

fn allocate_zeroed_array<T: Clone + Default + std::fmt::Debug, const N: usize>() -> Box<[T; N]> {
    vec![T::default(); N].try_into().expect("the vector has N elements")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(300))]

        #[test]
        fn matches_naive_search(
            words in prop::collection::vec("[abB_é]{3,6}", 0..12),
            text in "[aAbB_é\\x00\\x7f]{0,600}",
        ) {
            let mut actual = Vec::new();
            let keywords = KeywordSearcher::new(words.iter().map(String::as_str).zip(0..));
            keywords.for_each_match(text.as_bytes(), |id, offset| actual.push((id, offset)));
            actual.sort_unstable();
            actual.dedup();
            let positions = (0..words.len()).flat_map(|id| (0..text.len()).map(move |offset| (id, offset)));
            let lowered = text.to_ascii_lowercase().into_bytes();
            let is_match = |(id, offset): &(usize, usize)| {
                lowered[*offset..].starts_with(words[*id].to_ascii_lowercase().as_bytes())
            };
            prop_assert_eq!(actual, positions.filter(is_match).collect::<Vec<_>>());
        }
    }
}
