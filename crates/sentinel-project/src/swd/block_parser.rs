//! Parses the `FILE_ACTION` blocks in a model's reply. Anything that could be a damaged block is an error, and is
//! never skipped as prose.

use sentinel_util::text::{find_closest_match, quote_untrusted};

use super::{EditBatch, EditError, EditErrorCode, MAX_ACTIONS, MalformedBatch, RawEditAction};

const START_TAG: &str = "[FILE_ACTION";
const END_TAG: &str = "[/FILE_ACTION]";
const CONTENT_MARKER: &str = "CONTENT:";
const FIELD_NAMES: [&str; 4] = ["operation", "intent", "description", "content_hash"];
/// Longer text before a colon is assumed to be content instead of a misspelled field name.
const FIELD_NAME_LIMIT_BYTES: usize = 20;

/// Parses all blocks in `text`. Text without blocks yields an empty batch.
pub fn parse_blocks(text: &str) -> Result<EditBatch, MalformedBatch> {
    let text = text.trim_start_matches('\u{feff}');
    let mut raw_actions = Vec::new();
    let mut errors = Vec::new();
    for block in find_blocks(text)? {
        match block.parse_action(text) {
            Ok(raw_action) => raw_actions.push(raw_action),
            Err(error) => errors.push(block.build_error(error)),
        }
    }
    match EditBatch::from_raw_actions(raw_actions) {
        Ok(batch) if errors.is_empty() => Ok(batch),
        Ok(_) => Err(MalformedBatch(errors)),
        Err(MalformedBatch(validation_errors)) => {
            errors.extend(validation_errors);
            Err(MalformedBatch(errors))
        }
    }
}

/// A syntax error in one block.
#[derive(Debug, thiserror::Error)]
enum BlockError {
    #[error("its start tag is not [FILE_ACTION: path], alone on its line")]
    MalformedStartTag,
    #[error("it has no {END_TAG} of its own, so it may have been cut off")]
    MissingEndTag,
    #[error("another block starts before its {END_TAG}")]
    NestedStartTag,
    #[error("{} is given twice", .0.to_uppercase())]
    DuplicateField(&'static str),
    #[error("write {CONTENT_MARKER} exactly like that, in upper case")]
    MalformedContentMarker,
    #[error("{} is not a field; {hint}", quote_untrusted(line))]
    UnknownField { line: String, hint: String },
}

/// The location of one block in the text.
struct FileActionBlock<'a> {
    start_tag: &'a str,
    line_number: usize,
    /// The byte range of the lines between the tags.
    body_range: std::ops::Range<usize>,
}

/// Locates the blocks in `text`. Tags nest, so a block quoted inside another is content. A surplus end tag extends the
/// last block.
fn find_blocks(text: &str) -> Result<Vec<FileActionBlock<'_>>, EditError> {
    let mut blocks = Vec::<FileActionBlock>::new();
    let mut depth = 0_usize;
    let mut offset = 0;
    // The line of an `OPERATION` field outside any block, which indicates a damaged start tag.
    let mut orphan_field_line = None;
    // The previous non-blank line, if it has a start tag with a prefix, as in `**[FILE_ACTION: a]**`.
    let mut prefixed_tag_line = None;
    for (raw_line, number) in text.split_inclusive('\n').zip(1..) {
        let line = raw_line.trim();
        let start = offset;
        offset += raw_line.len();
        if let Some(number) = prefixed_tag_line
            && parse_field(line).is_ok()
            && line.contains(':')
        {
            return Err(EditErrorCode::Malformed.with_message(format!(
                "the block on line {number} has no start tag of the right form; write [FILE_ACTION: path] alone on \
                 its line"
            )));
        }
        if !line.is_empty() {
            let has_prefixed_tag =
                depth == 0 && !starts_with_ignore_case(line, START_TAG) && line.contains("FILE_ACTION:");
            prefixed_tag_line = has_prefixed_tag.then_some(number);
        }
        if starts_with_ignore_case(line, START_TAG) {
            if depth == 0 {
                if blocks.len() == MAX_ACTIONS {
                    return Err(
                        EditErrorCode::Malformed.with_message(format!("a batch holds at most {MAX_ACTIONS} actions"))
                    );
                }
                blocks.push(FileActionBlock { start_tag: line, line_number: number, body_range: offset..offset });
                orphan_field_line = None;
            }
            depth += 1;
        } else if starts_with_ignore_case(line, END_TAG) {
            let open_block = if orphan_field_line.is_none() { blocks.last_mut() } else { None };
            let Some(block) = open_block else {
                return Err(EditErrorCode::Malformed.with_message(format!(
                    "the end tag on line {number} has no start tag; write [FILE_ACTION: path] at the start of a line"
                )));
            };
            block.body_range.end = start;
            depth = depth.saturating_sub(1);
        } else if depth == 0 && starts_with_ignore_case(line, "OPERATION:") {
            orphan_field_line = Some(number);
        } else if depth == 0 && offset == text.len() && !line.is_empty() && starts_with_ignore_case(START_TAG, line) {
            return Err(
                EditErrorCode::Malformed.with_message(format!("the text is cut off in a start tag, on line {number}"))
            );
        }
    }
    match blocks.last() {
        Some(block) if depth > 0 => Err(block.build_error(BlockError::MissingEndTag)),
        _ => Ok(blocks),
    }
}

impl FileActionBlock<'_> {
    fn path(&self) -> Option<&str> {
        Some(self.start_tag[START_TAG.len()..].strip_circumfix(':', ']')?.trim())
    }

    fn build_error(&self, error: BlockError) -> EditError {
        EditErrorCode::Malformed.with_path(
            self.path().unwrap_or(self.start_tag),
            format!("the block on line {}: {error}", self.line_number),
        )
    }

    fn parse_action(&self, text: &str) -> Result<RawEditAction, BlockError> {
        let path = self.path().ok_or(BlockError::MalformedStartTag)?.to_owned();
        let mut rest = &text[self.body_range.clone()];
        let mut values = [const { None }; FIELD_NAMES.len()];
        let mut content = None;
        while let Some(raw_line) = rest.split_inclusive('\n').next() {
            if raw_line.trim_start().starts_with(CONTENT_MARKER) {
                content = Some(trim_outer_newlines(&rest.trim_start()[CONTENT_MARKER.len()..]).to_owned());
                break;
            }
            rest = &rest[raw_line.len()..];
            if !raw_line.trim().is_empty() {
                let (index, value) = parse_field(raw_line.trim())?;
                if values[index].replace(value.to_owned()).is_some() {
                    return Err(BlockError::DuplicateField(FIELD_NAMES[index]));
                }
            }
        }
        let [operation, intent, description, content_hash] = values;
        let operation = operation.unwrap_or_default();
        let description = description.unwrap_or_default();
        Ok(RawEditAction { path, operation, intent, description, content, content_hash })
    }
}

/// Parses a `NAME: value` line, and returns the name's index in [`FIELD_NAMES`] and the value.
fn parse_field(line: &str) -> Result<(usize, &str), BlockError> {
    let (name, value) = line.split_once(':').unwrap_or((line, ""));
    match FIELD_NAMES.iter().position(|field| field.eq_ignore_ascii_case(name.trim_end())) {
        Some(index) => Ok((index, value.trim())),
        None if starts_with_ignore_case(line, START_TAG) => Err(BlockError::NestedStartTag),
        None if name.trim_end().eq_ignore_ascii_case("content") => Err(BlockError::MalformedContentMarker),
        None => {
            let suggestion =
                if name.len() < FIELD_NAME_LIMIT_BYTES { find_closest_match(name, FIELD_NAMES) } else { None };
            let hint = match suggestion {
                Some(field) => format!("did you mean {}?", field.to_uppercase()),
                None => format!("the file's text goes after a {CONTENT_MARKER} line"),
            };
            Err(BlockError::UnknownField { line: line.to_owned(), hint })
        }
    }
}

/// Removes at most one line break from each end of `content`.
fn trim_outer_newlines(content: &str) -> &str {
    let content = content.strip_prefix("\r\n").or_else(|| content.strip_prefix('\n')).unwrap_or(content);
    content.strip_suffix("\r\n").or_else(|| content.strip_suffix('\n')).unwrap_or(content)
}

fn starts_with_ignore_case(line: &str, start: &str) -> bool {
    line.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
}
