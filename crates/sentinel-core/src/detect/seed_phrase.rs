//! Finds English BIP-39 seed phrases that have a valid checksum.
//!
//! The shortest phrase is 47 bytes long, so it fully covers at least one of the 16-byte blocks that start at multiples
//! of 32. A few SIMD instructions rule out a block that contains code punctuation. Any other block usually costs one
//! word lookup.

use std::{ops::Range, sync::LazyLock};

use bip39::{Language, Mnemonic};

use super::{iter_set_bits, pad_with_zeros};

const STRIDE_BYTES: usize = 32;
const BLOCK_BYTES: usize = 16;
const MIN_PHRASE_WORDS: usize = 12;
const MAX_PHRASE_WORDS: usize = 24;

/// Valid phrase lengths are multiples of this number of words.
const PHRASE_WORD_STEP: usize = 3;
const MIN_WORD_BYTES: usize = 3;
const MAX_WORD_BYTES: usize = 8;
/// The most wordlist words that may directly precede or follow a phrase, as in "my seed phrase ...".
const MAX_ADJACENT_WORDS: usize = 3;
/// The longest gap between words, which is enough for a quote, a comma, a newline, indentation and a list number.
const MAX_SEPARATOR_BYTES: usize = 32;
/// `0x01` in every byte. Multiplying by it broadcasts a byte.
const LOW_BIT_PER_BYTE: u128 = u128::MAX / 0xff;

/// A Bloom filter of the wordlist, with one hash per word.
static WORDLIST_BITMAP: LazyLock<[u64; 1024]> = LazyLock::new(|| {
    let mut bits = [0; 1024];
    for (_, slot) in Language::English.word_list().iter().map(|word| hash_leading_word(word.as_bytes())) {
        bits[slot / 64] |= 1 << (slot % 64);
    }
    bits
});

type SeedByteRange = Range<usize>;

/// Returns the byte range of each seed phrase in `text`.
pub(crate) fn find_seed_phrases(text: &[u8]) -> Vec<SeedByteRange> {
    let mut phrases = Vec::new();
    let mut run = Vec::new();
    let mut scanned_until = 0;
    for candidate in find_candidate_words(text) {
        if candidate.start < scanned_until {
            continue;
        }
        run.clear();
        run.extend(std::iter::successors(Some(candidate), |word| find_previous_word(text, word.start)));
        run.reverse();
        while let Some(next) = run.last().and_then(|word| find_next_word(text, word.end)) {
            run.push(next);
        }
        scanned_until = run.last().map_or(scanned_until, |word| word.end);
        if run.len() >= MIN_PHRASE_WORDS {
            let words: Vec<_> =
                run.iter().map(|range| (range.clone(), find_wordlist_index(&text[range.clone()]))).collect();
            phrases.extend(
                words.split(|(_, word_index)| word_index.is_none()).flat_map(|run| find_phrases_in_run(text, run)),
            );
        }
    }
    phrases
}

/// Returns the first word that starts in each stride whose first block has only letters and separators, if that word is
/// probably in the wordlist.
fn find_candidate_words(text: &[u8]) -> Vec<SeedByteRange> {
    let mut words = Vec::new();
    // Each batch of 64 strides is classified into a bitmask without branching.
    for (batch, base) in text.chunks(64 * STRIDE_BYTES).zip((0..).step_by(64 * STRIDE_BYTES)) {
        let mut candidate_blocks = 0_u64;
        for (index, stride) in batch.chunks(STRIDE_BYTES).enumerate() {
            candidate_blocks |= u64::from(stride.first_chunk().is_some_and(is_candidate_block)) << index;
        }
        for block_start in iter_set_bits(candidate_blocks).map(|index| base + STRIDE_BYTES * index) {
            let start = match find_word_start(&text[block_start..]) {
                BLOCK_BYTES => block_start + BLOCK_BYTES - 1 + find_word_start(&text[block_start + BLOCK_BYTES - 1..]),
                offset => block_start + offset,
            };
            if let Some(word) = match_word_at(text, start.min(text.len()))
                && !is_letter(text[start - 1])
            {
                words.push(word);
            }
        }
    }
    words
}

/// Returns the offset of the first word that starts after the first byte of `block`, or [`BLOCK_BYTES`] if none does.
/// Bit `0x40` distinguishes letters from separators.
#[inline(always)]
fn find_word_start(block: &[u8]) -> usize {
    let letters = u128::from_le_bytes(pad_with_zeros(block)) & (LOW_BIT_PER_BYTE * 0x40);
    (letters & !(letters << 8 | 0xff)).trailing_zeros() as usize / 8
}

#[inline(always)]
fn is_candidate_block(block: &[u8; BLOCK_BYTES]) -> bool {
    block.iter().fold(true, |is_candidate, byte| is_candidate & (is_letter(*byte) | is_separator(*byte)))
}

/// Returns the phrases in a `run` of consecutive wordlist words. One in 16 random sequences has a valid checksum, so a
/// phrase must start and end at a line boundary or near an end of the run.
fn find_phrases_in_run(text: &[u8], run: &[(SeedByteRange, Option<u16>)]) -> Vec<SeedByteRange> {
    let starts_line = |index: usize| text[run[index - 1].0.end..run[index].0.start].contains(&b'\n');
    let mut phrases = Vec::new();
    let mut first = 0;
    while first + MIN_PHRASE_WORDS <= run.len() {
        let ends = (first + MIN_PHRASE_WORDS..=run.len().min(first + MAX_PHRASE_WORDS))
            .step_by(PHRASE_WORD_STEP)
            .collect::<Vec<_>>();
        let end = ends.into_iter().rev().find(|end| {
            (first <= MAX_ADJACENT_WORDS || starts_line(first))
                && (run.len() - end <= MAX_ADJACENT_WORDS || starts_line(*end))
                && is_valid_mnemonic(
                    &run[first..*end].iter().flat_map(|(_, word_index)| *word_index).collect::<Vec<_>>(),
                )
        });
        phrases.extend(end.map(|end| run[first].0.start..run[end - 1].0.end));
        first = end.unwrap_or(first + 1);
    }
    phrases
}

/// Returns whether the words at `word_indices` form a plausible phrase with a valid checksum.
fn is_valid_mnemonic(word_indices: &[u16]) -> bool {
    let iter_words = || word_indices.iter().map(|word_index| Language::English.word_list()[usize::from(*word_index)]);
    // An ascending run is a copy of the wordlist, and a repeated word is a data table, such as `.word` in assembly.
    !word_indices.is_sorted_by(|a, b| a < b)
        && !word_indices.is_sorted_by(|a, b| a == b)
        && Mnemonic::parse_in_normalized(Language::English, &iter_words().collect::<Vec<_>>().join(" ")).is_ok()
}

fn find_wordlist_index(word: &[u8]) -> Option<u16> {
    Language::English.find_word(str::from_utf8(&word.to_ascii_lowercase()).ok()?)
}

#[inline(always)]
fn is_letter(byte: u8) -> bool {
    (byte | 0x20).wrapping_sub(b'a') < 26
}

/// Returns whether `byte` may separate the words of a sentence, an array or a numbered list.
#[inline(always)]
fn is_separator(byte: u8) -> bool {
    (byte <= b' ') | (byte == b'"') | (byte == b'\'') | (byte == b',') | (byte == b'.') | byte.is_ascii_digit()
}

/// Returns the range of the word at `start` if it passes [`WORDLIST_BITMAP`]. False positives are possible.
#[inline(always)]
fn match_word_at(text: &[u8], start: usize) -> Option<SeedByteRange> {
    let (length, slot) = hash_leading_word(&text[start..]);
    let is_listed = (WORDLIST_BITMAP[slot / 64] & (1 << (slot % 64)) != 0) & (length >= MIN_WORD_BYTES);
    (is_listed && !text.get(start + length).is_some_and(|next| is_letter(*next))).then_some(start..start + length)
}

fn find_next_word(text: &[u8], end: usize) -> Option<SeedByteRange> {
    match_word_at(text, end + text[end..].iter().take(MAX_SEPARATOR_BYTES).position(|byte| !is_separator(*byte))?)
}

fn find_previous_word(text: &[u8], start: usize) -> Option<SeedByteRange> {
    let end = start - text[..start].iter().rev().take(MAX_SEPARATOR_BYTES).position(|byte| !is_separator(*byte))?;
    let letter_count = text[..end].iter().rev().take(MAX_WORD_BYTES + 1).take_while(|byte| is_letter(**byte)).count();
    if letter_count == 0 {
        return None;
    }
    match_word_at(text, end - letter_count)
}

/// Returns the number of leading letters in `text`, at most eight, and their case-insensitive hash. All eight bytes are
/// processed in one `u64`.
#[inline(always)]
fn hash_leading_word(text: &[u8]) -> (usize, usize) {
    let bytes = u64::from_le_bytes(pad_with_zeros(text));
    let low_bits = LOW_BIT_PER_BYTE as u64;
    let lowered = (bytes | (low_bits * 0x20)) & (low_bits * 0x7f);
    let set_high_bit_if_at_least = |byte: u8| lowered + low_bits * u64::from(0x80 - byte);
    let non_letters =
        (!set_high_bit_if_at_least(b'a') | set_high_bit_if_at_least(b'z' + 1) | bytes) & (low_bits * 0x80);
    let length = non_letters.trailing_zeros() / 8;
    let word = lowered & u64::MAX.unbounded_shr(64 - 8 * length);
    (length as usize, (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(400))]

        #[test]
        fn finds_phrase_at_any_offset_with_any_separator(
            entropy: [u8; 32],
            bytes in prop::sample::select(&[16, 20, 24, 28, 32]),
            separator in prop::sample::select(&[" ", "\n", "\r\n", ", ", "\",\n        \"", "\n7. ", "\t"]),
            before in "[{}();x ]{0,40}[=:]",
            is_uppercase: bool,
        ) {
            let phrase = Mnemonic::from_entropy(&entropy[..bytes]).unwrap().words().collect::<Vec<_>>().join(separator);
            let text = format!("{before}{}", if is_uppercase { phrase.to_uppercase() } else { phrase });
            let expected_range = before.len()..text.len();
            prop_assert_eq!(find_seed_phrases(text.as_bytes()), [expected_range]);
        }
    }

    #[test]
    fn requires_valid_checksum() {
        let build_phrase = |byte| Mnemonic::from_entropy(&[byte; 16]).unwrap().to_string();
        let build_short_phrase = |last| format!("{}{last}", "zoo ".repeat(11));
        let shortest =
            Language::English.word_list().map(build_short_phrase).into_iter().filter(|text| text.len() == 47);
        let shortest = shortest.into_iter().find(|text| Mnemonic::parse_in_normalized(Language::English, text).is_ok());
        let shifted = (0..STRIDE_BYTES).map(|shift| (";".repeat(shift) + shortest.as_ref().unwrap(), 1));
        for (text, expected) in shifted.chain([
            (format!("my seed phrase {}", build_phrase(7)), 1),
            (format!("{}\n{}\n{}", build_phrase(7), build_phrase(8), build_phrase(9)), 3),
            (build_short_phrase("zoo"), 0),
            (".word 1\n".repeat(40), 0),
            (build_phrase(7).replacen(' ', " the ", 1), 0),
            (Language::English.word_list().join("\n"), 0),
        ]) {
            assert_eq!(find_seed_phrases(text.as_bytes()).len(), expected, "{text}");
        }
    }
}
