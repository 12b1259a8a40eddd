//! Records the files and hosts that a program's arguments refer to.

use super::{
    ShellAnalyzer,
    invocation::ProgramInvocation,
    value::{AbstractValue, UNKNOWN_MARKER, ValueOrigin, merge_origins},
};
use crate::{
    check::program_spec::ProgramRole,
    effects::{FileAccessKind, UrlTarget, parse_url_target},
    rules::GUARD_RULES,
    violation::ViolationCode,
};

/// The URL schemes that mark an argument of any program as a network address.
const NETWORK_SCHEMES: [&str; 10] = ["http", "https", "ftp", "ftps", "sftp", "ws", "wss", "ssh", "git", "rsync"];

/// The maximum number of parts of a compound argument, such as `key=@file`, that are checked as paths.
const MAX_OPERAND_PARTS: usize = 3;

impl ShellAnalyzer<'_> {
    /// Records the accesses that `call` makes to its operands according to its role, and returns its output.
    pub(super) fn eval_operands(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let ProgramInvocation { program, arguments, input, .. } = call;
        let operands = arguments.split_operands(program).1;
        let is_recursive = arguments.has_any_option(&program.recursive_options);
        let mut record_all_operands = |kind| {
            for path in operands {
                self.record_access(path, kind);
            }
        };

        match program.role {
            ProgramRole::Text => {}
            ProgramRole::Read if arguments.has_any_option(&program.in_place_options) => {
                record_all_operands(FileAccessKind::Write)
            }
            ProgramRole::Read => {
                let stdin = input.cloned().unwrap_or_else(|| AbstractValue::unknown(ValueOrigin::Local));
                let read_operand = |file: &AbstractValue| {
                    if file.text == "-" { stdin.clone() } else { self.record_read(file, FileAccessKind::Read) }
                };
                let contents: Vec<_> =
                    if operands.is_empty() { vec![stdin.clone()] } else { operands.iter().map(read_operand).collect() };
                return if program.is_passthrough {
                    AbstractValue::join(&contents, "")
                } else {
                    AbstractValue::unknown(merge_origins(&contents))
                };
            }
            ProgramRole::Write => {
                record_all_operands(if is_recursive { FileAccessKind::WriteTree } else { FileAccessKind::Write });
                if let Some(input) = *input
                    && program.is_passthrough
                {
                    for file in operands {
                        self.set_file_content(file, input, arguments.has_option("-a"));
                    }
                    return input.clone();
                } else if call.name == "mkdir" {
                    for directory in operands {
                        self.set_file_content(directory, &AbstractValue::default(), false);
                    }
                }
            }
            ProgramRole::Delete => {
                record_all_operands(if is_recursive { FileAccessKind::DeleteTree } else { FileAccessKind::Delete })
            }
            ProgramRole::DeleteTree => record_all_operands(FileAccessKind::DeleteTree),
            ProgramRole::Copy | ProgramRole::Move | ProgramRole::Link => self.eval_file_transfer(call),
            ProgramRole::Zip => {
                record_all_operands(FileAccessKind::ReadTree);
                for archive in arguments.split_operands(program).0.iter() {
                    self.record_access(archive, FileAccessKind::Write);
                }
            }
            ProgramRole::Unzip => self.eval_extraction(call, operands.first()),
            ProgramRole::Tar => self.eval_tar(call),
            ProgramRole::Fetch | ProgramRole::Connect => {
                self.eval_network_client(call);
                return AbstractValue::unknown(ValueOrigin::Downloaded);
            }
            _ => self.eval_unknown_program(call, operands),
        }
        AbstractValue::unknown(ValueOrigin::Local)
    }

    /// Evaluates a program whose use of `operands` is unknown: it may launch a command, or open any file or URL.
    fn eval_unknown_program(&mut self, call: &ProgramInvocation, operands: &[AbstractValue]) {
        let ProgramInvocation { program, arguments, input, .. } = call;
        let is_program_start = |pair: &[AbstractValue]| {
            GUARD_RULES.launched_programs.contains(&pair[0].text) && pair[1].text.starts_with('-')
        };
        if let Some(start) = call.words.windows(2).position(is_program_start) {
            self.run_in_subshell(|analyzer| analyzer.eval_call(&call.words[start..], *input));
        }
        for code in arguments.get_values(&program.script_options) {
            self.run_in_subshell(|analyzer| analyzer.eval_script(code, None));
        }
        self.record_possible_references(operands.iter().chain(arguments.get_unknown_option_values(program)));
    }

    /// Records the reads, writes and deletions of a copy, move or link command.
    fn eval_file_transfer(&mut self, call: &ProgramInvocation) {
        let ProgramInvocation { program, arguments, .. } = call;
        let target_directory = arguments.get_values(&program.target_directory_options).last();
        let current_directory = AbstractValue::from_text(".");
        let (target, sources) = match (target_directory, arguments.operands.split_last()) {
            (Some(directory), _) => (directory, &arguments.operands[..]),
            (None, Some((_, []))) => (&current_directory, &arguments.operands[..]),
            (None, Some(split)) => split,
            (None, None) => return,
        };

        let is_remote =
            |word: &AbstractValue| ["scp", "rsync"].contains(&call.name) && parse_remote_host(&word.text).is_some();
        for word in arguments.operands.iter().filter(|word| is_remote(word)) {
            self.record_address(word);
        }

        let is_target_directory =
            target_directory.is_some() || sources.len() > 1 || target.text.ends_with('/') || self.is_directory(target);
        let is_recursive = arguments.has_any_option(&program.recursive_options) || program.role == ProgramRole::Move;
        for source in sources {
            let copies_contents_only = call.name == "rsync" && source.text.ends_with('/');
            let destination = match source.text.trim_end_matches('/').rsplit(['/', ':']).next() {
                Some(name) if is_target_directory && !copies_contents_only => {
                    target.with_text(format!("{}/{name}", target.text))
                }
                _ => target.clone(),
            };
            let content = match program.role {
                _ if is_remote(source) => Some(AbstractValue::unknown(ValueOrigin::Downloaded)),
                ProgramRole::Link if arguments.has_option("-s") => None,
                _ => {
                    self.record_access(
                        source,
                        if is_recursive { FileAccessKind::ReadTree } else { FileAccessKind::Read },
                    );
                    self.get_file_content(source)
                }
            };
            match program.role {
                ProgramRole::Move => self.record_access(source, FileAccessKind::DeleteTree),
                // A hard link gives write access to the source under another name.
                ProgramRole::Link if !arguments.has_option("-s") => self.record_access(source, FileAccessKind::Write),
                _ => {}
            }
            if is_remote(target) {
                continue;
            }
            let write_kind = if is_recursive { FileAccessKind::WriteTree } else { FileAccessKind::Write };
            self.record_access(
                &destination,
                if arguments.has_any_option(&program.delete_options) { FileAccessKind::DeleteTree } else { write_kind },
            );
            if let Some(content) = content {
                self.set_file_content(&destination, &content, false);
            }
            if program.role == ProgramRole::Link && arguments.has_option("-s") {
                self.record_symlink(&destination, source);
            }
        }
    }

    fn eval_tar(&mut self, call: &ProgramInvocation) {
        let has_any_option = |names: &[&str]| names.iter().any(|name| call.arguments.has_option(name));
        let writes_archive = has_any_option(&["-c", "-r", "-u", "--create", "--append", "--update"]);
        let archive = call.arguments.get_value("-f").or(call.arguments.get_value("--file"));
        if let Some(archive) = archive {
            self.record_access(archive, if writes_archive { FileAccessKind::Write } else { FileAccessKind::Read });
        }
        if writes_archive {
            self.run_in_subshell(|analyzer| {
                for directory in call.arguments.get_values(&call.program.target_directory_options) {
                    analyzer.change_directory(directory);
                }
                for path in &call.arguments.operands {
                    analyzer.record_access(path, FileAccessKind::ReadTree);
                }
                AbstractValue::default()
            });
        } else if has_any_option(&["-x", "--extract", "--get"]) {
            self.eval_extraction(call, archive);
        }
    }

    /// Records the extraction of `archive`, or of standard input, as a write to an unknown path in the target
    /// directory.
    fn eval_extraction(&mut self, call: &ProgramInvocation, archive: Option<&AbstractValue>) {
        let source = archive
            .filter(|archive| archive.text != "-")
            .map_or(call.input.cloned(), |archive| self.get_file_content(archive));
        let is_downloaded = source.is_some_and(|source| source.origin == ValueOrigin::Downloaded);
        self.run_in_subshell(|analyzer| {
            for directory in call.arguments.get_values(&call.program.target_directory_options) {
                analyzer.change_directory(directory);
            }
            analyzer.record_access(&AbstractValue::from_text(format!("./{UNKNOWN_MARKER}")), FileAccessKind::Write);
            if is_downloaded && let Some(directory) = &analyzer.state.working_directory {
                analyzer.extracted_download_directories.push(directory.clone());
            }
            AbstractValue::default()
        });
    }

    /// Records the hosts that a network client connects to, and the files that it saves or uploads.
    pub(super) fn eval_network_client(&mut self, call: &ProgramInvocation) {
        let ProgramInvocation { program, arguments, .. } = call;
        let is_fetch = program.role == ProgramRole::Fetch;
        let hosts =
            arguments.operands.iter().filter(|word| !word.text.chars().all(|character| character.is_ascii_uppercase()));
        for address in
            hosts.take(if is_fetch { usize::MAX } else { 1 }).chain(arguments.get_values(&program.host_options))
        {
            self.record_address(address);
            let name =
                address.text.split(['?', '#']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
            let saves_by_default = call.name == "wget"
                && !arguments.has_any_option(&program.write_options)
                && !arguments.has_option("--spider");
            if saves_by_default || is_fetch && arguments.has_any_option(&program.in_place_options) {
                let directory = arguments
                    .get_values(&program.target_directory_options)
                    .last()
                    .map_or(".", |directory| &directory.text);
                self.record_write(
                    &AbstractValue::from_text(format!("{directory}/{name}")),
                    &AbstractValue::unknown(ValueOrigin::Downloaded),
                );
            }
        }
        self.record_uploads(call);
    }

    /// Records the files that `call` uploads, and requires approval if it sends environment variables.
    fn record_uploads(&mut self, call: &ProgramInvocation) {
        let ProgramInvocation { program, arguments, input, .. } = call;
        let mut sent_values: Vec<_> = input.cloned().into_iter().collect();
        for value in arguments.get_values(&program.upload_options) {
            let file =
                value.text.split_once(['@', '<']).filter(|(name, _)| !name.trim_end_matches('=').contains(['=', '"']));
            if let Some((_, file)) = file {
                let path = value.with_text(file.split(';').next().unwrap_or(file));
                sent_values.push(self.record_read(&path, FileAccessKind::Read));
            }
            sent_values.push(value.clone());
        }

        if sent_values.iter().chain(&arguments.operands).any(|value| value.origin == ValueOrigin::Environment) {
            self.effects.add_violation(
                ViolationCode::SecretExposure
                    .require_approval("The command sends environment variables to another machine."),
            );
        }
    }

    /// Records the host or local file that `address` refers to, or that the host is unknown.
    pub(super) fn record_address(&mut self, address: &AbstractValue) {
        match parse_url_target(parse_remote_host(&address.text).unwrap_or(&address.text)) {
            Some(UrlTarget::Host(host)) => self.effects.hosts.push(host),
            Some(UrlTarget::File(path)) => {
                self.record_access(&AbstractValue::from_text(path.to_string_lossy()), FileAccessKind::Read)
            }
            None => self.effects.has_unknown_host = true,
        }
    }

    /// Records `words` that a program may interpret as URLs or files. A word counts as a file only if that file exists.
    pub(super) fn record_possible_references<'v>(&mut self, words: impl IntoIterator<Item = &'v AbstractValue>) {
        for word in words {
            let scheme = word.text.split_once("://").map(|(scheme, _)| scheme.trim_start_matches("git+"));
            if scheme.is_some_and(|scheme| NETWORK_SCHEMES.contains(&scheme)) || word.text.starts_with("git@") {
                self.record_address(word);
            } else if !word.text.contains('\n') {
                // A path may be part of a word, as in `HEAD:.env`, `key=@file` or `directory:/mount`.
                let parts = word.text.split(['@', '=', ':']).filter(|part| *part != word.text).take(MAX_OPERAND_PARTS);
                for part in parts.chain([word.text.as_str()]) {
                    self.record_access(&word.with_text(part), FileAccessKind::UnknownUse);
                }
            }
        }
    }
}

/// Returns the `user@host` of `user@host:path`, or all of `text` if it is a URL.
fn parse_remote_host(text: &str) -> Option<&str> {
    let (host, path) = text.split_once(':').filter(|(host, _)| !host.contains(['/', '[']))?;
    Some(if path.starts_with("//") || host == "file" || path.contains('@') { text } else { host })
}
