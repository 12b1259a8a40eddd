//! Removes file action blocks from a streaming response, so that the terminal shows only its prose.
//!
//! This affects only the display. The file editor (`swd`) parses the complete response to decide what to apply.

const BLOCK_START_TAG: &str = "[FILE_ACTION:";
const BLOCK_END_TAG: &str = "[/FILE_ACTION]";

/// A streaming filter that drops the lines from `[FILE_ACTION:` to `[/FILE_ACTION]`.
#[derive(Default)]
pub struct ActionBlockFilter {
    in_block: bool,
    /// The start of the current line, buffered while it could still become a tag.
    pending_prefix: String,
    /// Whether the rest of the current line is displayed, or `None` while that is undecided.
    is_line_visible: Option<bool>,
}

impl ActionBlockFilter {
    /// Consumes the next `chunk` of the response and returns the text to display.
    pub fn filter_chunk(&mut self, chunk: &str) -> String {
        let mut prose = String::new();
        for c in chunk.chars() {
            match self.is_line_visible {
                Some(true) => prose.push(c),
                Some(false) => {}
                None => self.buffer_char(c, &mut prose),
            }
            if c == '\n' {
                self.is_line_visible = None;
            }
        }
        prose
    }

    /// Returns the buffered text that remains to be displayed at the end of the response.
    pub fn finish(self) -> String {
        if self.in_block { String::new() } else { self.pending_prefix }
    }

    /// Buffers `c`. Once the line's visibility is known, clears the buffer, and appends it to `prose` if it is visible.
    fn buffer_char(&mut self, c: char, prose: &mut String) {
        let is_indent =
            matches!(c, ' ' | '\t') && self.pending_prefix.chars().next_back().is_none_or(char::is_whitespace);
        self.pending_prefix.push(c);
        if is_indent {
            return;
        }

        let tag = if self.in_block { BLOCK_END_TAG } else { BLOCK_START_TAG };
        let line_start = self.pending_prefix.trim_start_matches([' ', '\t']);
        if line_start == tag {
            self.in_block = !self.in_block;
            self.is_line_visible = Some(false);
        } else if tag.starts_with(line_start) {
            return;
        } else {
            self.is_line_visible = Some(!self.in_block);
            if !self.in_block {
                prose.push_str(&self.pending_prefix);
            }
        }
        self.pending_prefix.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    proptest! {
        #![proptest_config(build_proptest_config(64))]

        #[test]
        fn hides_blocks_and_keeps_prose_for_any_chunk_size(size in 1..40usize) {
            let response = "Só [FILE_ACTION: no]\n\n  [FILE_ACTION: a]\nCONTENT:\nx [/FILE_ACTION]\n[/FILE_ACTION]\n [F] ok\n[FILE";
            let mut filter = ActionBlockFilter::default();
            let chars: Vec<_> = response.chars().collect();
            let prose: String = chars.chunks(size).map(|chunk| filter.filter_chunk(&String::from_iter(chunk))).collect();
            prop_assert_eq!(prose + &filter.finish(), "Só [FILE_ACTION: no]\n\n [F] ok\n[FILE");
        }
    }
}
