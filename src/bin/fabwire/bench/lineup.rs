//! Starts every contender, on one provider if that can be had.

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use super::contender::{self, Contender};
use super::cores::Placement;
use super::report::{Entry, Setup};
use super::session::Session;
use super::site::Site;

/// The contenders of a run, before they are started.
pub struct Lineup<'a> {
    pub contenders: &'a [Contender],
    /// The longest message of the run.
    pub largest: usize,
    pub rounds: u16,
    pub progress: &'a ProgressBar,
}

impl Lineup<'_> {
    /// A plugin chooses its own provider: aws-ofi-nccl takes `tcp;ofi_rxm` on loopback, where
    /// fabwire takes `tcp`. Unless the user has named a provider, the others then follow the plugin.
    pub fn start(
        &self,
        session: &mut Session<'_>,
        provider: Option<String>,
    ) -> Result<(Setup, Vec<Entry>)> {
        let sites = session.survey(provider.clone())?;
        let may_follow = !sites[0].provider_is_named;
        let (setup, entries) = self.start_on(session, sites)?;
        let elsewhere = entries.iter().filter(|e| e.is_plugin_off(&setup.provider));
        let taken = elsewhere.filter_map(|entry| entry.provider.clone()).next();
        let Some(taken) = taken.filter(|_| may_follow) else {
            return Ok((setup, entries));
        };
        let followed = session.survey(Some(taken));
        match followed.and_then(|sites| self.start_on(session, sites)) {
            Ok((mut followed, entries)) => {
                let has_moved = followed.provider != setup.provider;
                followed.preferred_provider = has_moved.then_some(setup.provider);
                Ok((followed, entries))
            }
            Err(error) => {
                log::warn!("the other contenders cannot run on a plugin's provider: {error:#}");
                let sites = session.survey(provider)?;
                self.start_on(session, sites)
            }
        }
    }

    fn start_on(
        &self,
        session: &mut Session<'_>,
        [ours, theirs]: [Site; 2],
    ) -> Result<(Setup, Vec<Entry>)> {
        ensure!(
            ours.provider == theirs.provider,
            "the ranks chose the providers {} and {}: name one with --provider",
            ours.provider,
            theirs.provider
        );
        let placement = Placement::choose(&ours.allowance, &theirs.allowance);
        let placement = placement.context("a rank is allowed on no CPU")?;
        let mut entries = Vec::new();
        for (contender, name) in self
            .contenders
            .iter()
            .zip(contender::names(self.contenders))
        {
            self.progress.set_message(format!("connecting {name}"));
            let connected = session.start(contender.clone(), placement, self.largest);
            let connected = connected.with_context(|| format!("cannot start `{name}`"))?;
            entries.push(Entry {
                description: connected.description,
                provider: connected.provider,
                longest_message: connected.longest_message,
                contender: contender.clone(),
                name,
            });
        }
        let setup = Setup {
            fabwire: env!("CARGO_PKG_VERSION").to_owned(),
            optimized: !cfg!(debug_assertions),
            libfabric: ours.libfabric,
            provider: ours.provider,
            preferred_provider: None,
            device: ours.device,
            placement,
            rounds: self.rounds,
        };
        Ok((setup, entries))
    }
}
