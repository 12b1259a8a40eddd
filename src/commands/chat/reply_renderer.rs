//! Renders a model's streamed text. Control characters are escaped, and on a terminal each line gets a margin, so that
//! the text can neither move the cursor nor be mistaken for sentinel's own output.

use sentinel_agent::chat::block_filter::ActionBlockFilter;
use sentinel_util::text::{escape_unprintable, is_unprintable};

/// Converts the chunks of a reply into text that is safe to print.
pub(crate) struct ReplyRenderer {
    /// Removes action blocks from the text. `None` if they are shown.
    block_filter: Option<ActionBlockFilter>,
    /// The prefix of each output line. It is empty if the output is not a terminal.
    margin: &'static str,
    is_mid_line: bool,
    /// The number of blank lines deferred so that trailing ones are trimmed, or `None` before the first text.
    blank_lines: Option<usize>,
}

impl ReplyRenderer {
    pub(crate) fn new(shows_blocks: bool, is_terminal: bool) -> Self {
        let margin = if is_terminal { "│ " } else { "" };
        Self {
            block_filter: (!shows_blocks).then(ActionBlockFilter::default),
            margin,
            is_mid_line: false,
            blank_lines: None,
        }
    }

    /// Returns the text to print for `chunk`.
    pub(crate) fn render_chunk(&mut self, chunk: &str) -> String {
        let text =
            self.block_filter.as_mut().map_or_else(|| chunk.into(), |block_filter| block_filter.filter_chunk(chunk));
        self.render_text(&text)
    }

    /// Returns the remaining text of the reply, and resets the renderer for the next one.
    pub(crate) fn finish(&mut self) -> String {
        let buffered_text =
            self.block_filter.as_mut().map(std::mem::take).map(ActionBlockFilter::finish).unwrap_or_default();
        let output = self.render_text(&(buffered_text + "\n"));
        self.blank_lines = None;
        output
    }

    pub(crate) fn is_mid_line(&self) -> bool {
        self.is_mid_line
    }

    fn render_text(&mut self, text: &str) -> String {
        let mut output = String::new();
        for character in text.chars().filter(|character| *character != '\r') {
            if !self.is_mid_line {
                if character == '\n' {
                    self.blank_lines = self.blank_lines.map(|count| count + 1);
                    continue;
                }
                let deferred_count = self.blank_lines.replace(0).unwrap_or(0);
                output += &format!("{}\n", self.margin.trim_end()).repeat(deferred_count);
                output += self.margin;
            }
            if is_unprintable(character) && !matches!(character, '\n' | '\t') {
                output += &escape_unprintable(&character.to_string());
            } else {
                output.push(character);
            }
            self.is_mid_line = character != '\n';
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    proptest! {
        #![proptest_config(build_proptest_config(128))]

        #[test]
        fn every_line_has_a_margin_and_no_control_characters(chunks in prop::collection::vec("(\\PC|[\n\r\t\x1b\x07\u{9b}\u{202e}]){0,9}", 0..9), shows_blocks: bool) {
            let mut renderer = ReplyRenderer::new(shows_blocks, true);
            let output = chunks.iter().map(|chunk| renderer.render_chunk(chunk)).collect::<String>() + &renderer.finish();
            prop_assert!(output.is_empty() || output.ends_with('\n'));
            prop_assert!(output.lines().all(|line| line.starts_with('│') && !line.contains(|character| character != '\t' && is_unprintable(character))));
        }
    }
}
