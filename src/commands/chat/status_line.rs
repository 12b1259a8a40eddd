//! Shows progress on one terminal line that is overwritten in place.

use std::{
    env, io,
    io::{IsTerminal, Write},
};

use rustix::termios::tcgetwinsize;
use sentinel_util::text::truncate_chars;

const ERASE_LINE: &str = "\r\x1b[2K";
/// The number of columns that are reserved so that an echoed `^C` does not wrap onto another line.
const RESERVED_COLUMNS: usize = 4;

pub(crate) struct StatusLine {
    is_enabled: bool,
    is_visible: bool,
}

impl StatusLine {
    /// Creates a hidden status line. It is disabled if replies are piped, since they may reach the terminal any time.
    pub(crate) fn new(prints_replies: bool) -> Self {
        let supports_escape_codes =
            io::stderr().is_terminal() && env::var_os("TERM").is_none_or(|terminal_type| terminal_type != "dumb");
        Self { is_enabled: supports_escape_codes && (io::stdout().is_terminal() || !prints_replies), is_visible: false }
    }

    pub(crate) fn show(&mut self, text: &str) {
        if self.is_enabled {
            let columns = tcgetwinsize(io::stderr()).map_or(0, |size| usize::from(size.ws_col));
            self.write(truncate_chars(text, columns.saturating_sub(RESERVED_COLUMNS)));
            self.is_visible = true;
        }
    }

    pub(crate) fn hide(&mut self) {
        if std::mem::take(&mut self.is_visible) {
            self.write("");
        }
    }

    /// Erases the current line unconditionally, which also removes an echoed `^C`.
    pub(crate) fn clear(&self) {
        self.write("");
    }

    fn write(&self, text: &str) {
        if self.is_enabled {
            let _ = io::stderr().write_all(format!("{ERASE_LINE}{text}").as_bytes());
        }
    }
}
