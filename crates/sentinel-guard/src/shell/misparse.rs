//! Detects scripts that the grammar parses differently from a real shell, which could hide a command.

use crate::check::shell::ShellScript;

/// The node kinds that an unescaped newline terminates in a real shell.
const SINGLE_LINE_NODE_KINDS: [&str; 12] = [
    "command",
    "command_name",
    "declaration_command",
    "unset_command",
    "variable_assignment",
    "variable_assignments",
    "word",
    "concatenation",
    "simple_expansion",
    "special_variable_name",
    "file_redirect",
    "herestring_redirect",
];

/// Returns whether `text`, the source of `script`, contains a NUL, or a `#` or newline that the grammar misinterprets.
pub(crate) fn is_misparsed(script: &ShellScript, text: &str) -> bool {
    let find_node_at = |offset: usize| script.root_node().descendant_for_byte_range(offset, offset + 1);
    text.match_indices(['\0', '#', '\n']).any(|(offset, matched)| match (matched, &text[..offset]) {
        // In a shell, `#` starts a comment only at the beginning of a word.
        ("#", before) => {
            let is_inside_word = ["\\ ", "\\\t", "\\\n"].iter().any(|escape| before.ends_with(escape))
                || before.ends_with(|character| !" \t\n;&|(".contains(character));
            is_inside_word
                && find_node_at(offset).is_some_and(|node| node.kind() == "comment" && node.start_byte() == offset)
        }
        ("\n", before) => {
            let is_escaped = before.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
            !is_escaped && find_node_at(offset).is_some_and(|node| SINGLE_LINE_NODE_KINDS.contains(&node.kind()))
        }
        _ => true,
    })
}
