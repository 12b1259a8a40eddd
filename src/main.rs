//! The `sentinel` executable.

use std::process::ExitCode;

fn main() -> ExitCode {
    sentinel::commands::main()
}
