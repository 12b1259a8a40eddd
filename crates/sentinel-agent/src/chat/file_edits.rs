//! Applies the edits in a response through the file editor (`swd`), and asks the user to confirm those that need
//! approval.

use std::ops::ControlFlow::{Break, Continue};

use sentinel_core::secrets::MASK_PLACEHOLDER;
use sentinel_project::{
    swd::{
        EditAction, EditBatch, EditError, EditErrorCode, EditOptions, EditReport, FileEditStatus, MalformedBatch,
        MemoryFileOperation,
    },
    verify::mask_secrets,
};

use super::{
    ChatError, ChatEvent, ChatSession, ChatStopReason,
    request::{ChatRequestRunner, ChatStepResult},
};

impl ChatRequestRunner<'_, '_> {
    /// Applies the write actions of `response`. Afterwards, `rejection_code` is set if the batch needs a correction.
    pub(crate) fn apply_edits(&mut self, response: &EditBatch) -> ChatStepResult {
        let actions = response.iter_write_actions().cloned().collect();
        let batch = EditBatch { actions, request: Some(self.prompt.into()), ..EditBatch::default() };
        let mut options = EditOptions {
            dry_run: self.session.settings.dry_run,
            allow_risky: self.session.settings.allow_risky,
            agent: Some("chat".into()),
            model: self.result.model.as_ref().map(ToString::to_string),
            ..EditOptions::default()
        };

        if self.cancellation.is_cancelled() {
            self.session.conversation.add_notice("The user cancelled the request. That batch was not applied.");
            return Ok(Break(ChatStopReason::Cancelled));
        }

        let mut report = self.session.apply_batch(&batch, &options)?;
        if report.most_severe_code() == Some(EditErrorCode::ApprovalRequired) {
            let confirmation = if options.dry_run { None } else { self.frontend.confirm_batch(&report) };
            if confirmation != Some(true) {
                return Ok(Break(self.reject_unapproved_batch(report, confirmation.is_some())));
            }
            options.allow_risky = true;
            report = self.session.apply_batch(&batch, &options)?;
        }

        if !report.ok {
            return Ok(self.request_correction(&report));
        }
        self.rejection_code = None;
        self.correction_count = 0;
        self.frontend.handle_event(ChatEvent::BatchProcessed(&report));
        self.session.record_applied_batch(&batch, &report);
        self.result.record_edits(&report);
        if report.batch_id.is_some()
            && let Some(branch) = &self.session.branch
            && branch.commit_batch(&report, self.prompt)?
        {
            self.frontend.handle_event(ChatEvent::Committed(&branch.name));
        }
        Ok(Continue(()))
    }

    /// Ends the request, so that the model gets no turn in which to work around the missing approval.
    fn reject_unapproved_batch(&mut self, report: EditReport, was_prompted: bool) -> ChatStopReason {
        self.session.conversation.add_notice("The user did not approve that batch, so no file was changed.");
        if !was_prompted {
            self.frontend.handle_event(ChatEvent::BatchProcessed(&report));
        }
        self.result.problems = report.errors;
        if was_prompted { ChatStopReason::Declined } else { ChatStopReason::Refused(EditErrorCode::ApprovalRequired) }
    }
}

impl ChatSession<'_> {
    fn apply_batch(&self, batch: &EditBatch, options: &EditOptions) -> Result<EditReport, ChatError> {
        if let Some(branch) = &self.branch {
            branch.ensure_checked_out()?;
        }
        let check_action = |action: &EditAction| {
            let message = self.detect_data_loss(action, batch.request.as_deref().unwrap_or_default())?.into();
            Some(EditError { code: EditErrorCode::PreconditionFailed, path: Some(action.path.to_string()), message })
        };
        let errors: Vec<_> = batch.actions.iter().filter_map(check_action).collect();
        if errors.is_empty() {
            return Ok(self.editor.apply_batch(batch, options)?);
        }
        Ok(EditReport::from_malformed(MalformedBatch(errors), options.dry_run))
    }

    /// Returns a message for the model if `action` would discard content that the model has not seen. Models write
    /// whole files, so unseen content would be lost. Content quoted in the user's `request` counts as seen.
    fn detect_data_loss(&self, action: &EditAction, request: &str) -> Option<&'static str> {
        let replaces_content = action.operation == MemoryFileOperation::Modify && action.content.is_some();
        let current_text = match self.editor.read_file(&action.path) {
            Ok(current_text) => current_text,
            Err(error) => {
                let path = self.project.root.join(action.path.as_str());
                let is_file = path.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
                return (replaces_content && is_file && error.code == EditErrorCode::PreconditionFailed)
                    .then_some("it cannot be shown to you, so you cannot write it whole");
            }
        };

        if replaces_content
            && !self.conversation.has_seen_file(action.path.as_str())
            && !request.contains(current_text.trim())
        {
            return Some("you have not seen it, so what it holds would be lost; READ it first");
        }
        if self.conversation.has_file_changed(action.path.as_str(), &current_text) {
            return Some("it has changed since you saw it; READ it again");
        }

        let adds_mask_placeholder = action
            .content
            .as_ref()
            .is_some_and(|new_text| new_text.contains(MASK_PLACEHOLDER) && !current_text.contains(MASK_PLACEHOLDER));
        if adds_mask_placeholder && mask_secrets(&current_text) != current_text {
            return Some("it would lose a value that was masked when the conversation was saved; READ it again");
        }
        None
    }

    fn record_applied_batch(&mut self, batch: &EditBatch, report: &EditReport) {
        if report.dry_run {
            self.conversation.add_notice("That batch is valid, but this is a dry run, so no file was changed.");
            return;
        }
        for action in &batch.actions {
            self.conversation.record_seen_file(action.path.as_str(), action.content.as_deref());
        }
        let changed = report.files.iter().filter(|file| file.status == FileEditStatus::Verified);
        let changed: Vec<_> = changed.map(|file| format!("{} {}", file.operation.as_str(), file.path)).collect();
        self.conversation.add_notice(&match &changed[..] {
            [] => "That batch changed no file.".into(),
            changed => format!("Applied and read back: {}.", changed.join(", ")),
        });
    }
}
