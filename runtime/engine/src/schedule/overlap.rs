//! Starts a decode step before the one ahead of it has ended, so that the device never waits for the host.
//!
//! The device feeds the tokens that it sampled to the next step. So the host learns one step late that a sequence has
//! ended, and ignores its row in that step. The row writes only to pages and a state that the sequence held and had not
//! cached, and whoever gets those next comes later in the device's queue.

use super::job::{Answer, Job};
use super::masks::Masks;
use super::{Engine, Ticket};
use crate::Error;
use crate::batch::Phase;
use std::iter::once;
use std::time::Instant;

/// A step that has been started, with the job of each row.
pub(super) struct Flight {
    tickets: Vec<Ticket>,
    /// When it was started, or when the step before it ended if that is later.
    began: Instant,
}

impl Engine {
    /// Whether every job takes just its last token next, and needs nothing of that step but the sampled id.
    pub(super) fn can_overlap(&self) -> bool {
        let is_plain = self.speculation.is_none() && self.decoder.meter.is_none() && self.health().is_none();
        self.overlaps && is_plain && self.running.iter().all(Job::needs_only_ids)
    }

    /// Ends one step. It starts that step first unless it is in flight, and the next too if the batch will not change.
    pub(super) fn advance_overlapped(&mut self) -> Result<(), Error> {
        let Flight { tickets, began } = match self.flight.take() {
            Some(flight) => flight,
            None => self.launch(false)?,
        };
        // The host now has the tokens that this step was fed, which its masks depend on.
        let rows = tickets.iter().map(|&ticket| (self.running.iter().find(|job| job.ticket == ticket), 1));
        let masks =
            Masks::of(rows, &self.limits().decoding(tickets.len()), &self.decoder.config).and_then(Masks::compute);
        self.decoder.close_decoding(tickets.len(), masks, self.stats.samples())?;
        let is_whole = self.running.iter().map(|job| &job.ticket).eq(&tickets);
        if is_whole && self.can_overlap() && self.reserve_next() {
            self.flight = Some(self.launch(true)?);
        }
        let (ids, choices) = self.decoder.finish_decoding()?;
        let ended_at = Instant::now();
        self.flight.iter_mut().for_each(|next| next.began = ended_at);
        let traffic = choices.filter(|_| is_whole).map(|choices| {
            let batch: Vec<_> = self.running.iter().map(|job| job.sequence(1, Phase::Decode, 1.0)).collect();
            self.decoder.traffic_of(&batch, &choices)
        });
        self.stats.record_decoding(tickets.len(), traffic, ended_at - began);

        // The jobs that remain are in the order of their rows.
        let (mut index, mut ended) = (0, Vec::new());
        for (row, (ticket, id)) in tickets.into_iter().zip(ids).enumerate() {
            if self.running.get(index).is_some_and(|job| job.ticket == ticket) {
                let end = self.settle(index, 1, 0, once(Answer { row, id, logprobs: None }))?;
                ended.extend(end.map(|event| (ticket, event)));
                index += 1;
            }
        }
        self.retire(ended);
        Ok(())
    }

    /// Gives each job a page for the step after the one in flight. Returns false if the batch should be formed anew.
    fn reserve_next(&mut self) -> bool {
        let limits = self.limits();
        let can_admit = !self.waiting.is_empty() && self.running.len() < limits.sequences;
        let reserve = |job: &mut Job| self.cache.extend(&mut job.table, [job.tokens.len() + 1; 2], 0);
        !can_admit
            && self.running.iter().all(|job| job.has_room_after_next(limits.context))
            && self.running.iter_mut().all(reserve)
    }

    /// Starts the jobs' next step, or if `is_ahead` the one after it.
    fn launch(&mut self, is_ahead: bool) -> Result<Flight, Error> {
        let (scale, began) = (self.decoder.config.scales.logits, Instant::now());
        let sequence = |job| if is_ahead { Job::after_next(job, scale) } else { job.sequence(1, Phase::Decode, scale) };
        let batch: Vec<_> = self.running.iter().map(sequence).collect();
        self.decoder.start_decoding(&batch, std::mem::take(&mut self.cache.copies), is_ahead)?;
        Ok(Flight { tickets: self.running.iter().map(|job| job.ticket).collect(), began })
    }
}
