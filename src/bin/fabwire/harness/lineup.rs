//! Starts every contender, on one provider if that can be had.

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

use super::contender::{self, Contender};
use super::cores::{Allowance, Placement};
use super::report::{End, Entry, Setup, Subject};
use super::session::Session;
use super::site::Site;
use super::workload::Needs;

/// The contenders of a run, before they are started.
pub struct Lineup<'a> {
    pub contenders: &'a [Contender],
    pub needs: Needs,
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
        let elsewhere = entries
            .iter()
            .filter(|e| e.is_plugin_off(&setup.subject.provider));
        let taken = elsewhere.filter_map(|entry| entry.provider.clone()).next();
        let Some(taken) = taken.filter(|_| may_follow) else {
            return Ok((setup, entries));
        };
        let followed = session.survey(Some(taken));
        match followed.and_then(|sites| self.start_on(session, sites)) {
            Ok((mut followed, entries)) => {
                let has_moved = followed.subject.provider != setup.subject.provider;
                followed.preferred_provider = has_moved.then_some(setup.subject.provider);
                Ok((followed, entries))
            }
            Err(error) => {
                log::warn!("the other contenders cannot run on a plugin's provider: {error:#}");
                let sites = session.survey(provider)?;
                self.start_on(session, sites)
            }
        }
    }

    fn start_on(&self, session: &mut Session<'_>, sites: Vec<Site>) -> Result<(Setup, Vec<Entry>)> {
        let ours = &sites[0];
        if let Some(theirs) = sites.iter().find(|it| it.provider != ours.provider) {
            let (ours, theirs) = (&ours.provider, &theirs.provider);
            bail!("the ranks chose the providers {ours} and {theirs}: name one with --provider");
        }
        let placement = match self.needs.is_collective {
            true => Placement {
                same_host: session.team.is_local(),
                cpus: None,
                shares_cpu: Allowance::are_crowded(sites.iter().map(|it| &it.allowance)),
            },
            false => Placement::choose(&ours.allowance, &sites[1].allowance)
                .context("a rank is allowed on no CPU")?,
        };
        let mut entries = Vec::new();
        for (contender, name) in self
            .contenders
            .iter()
            .zip(contender::names(self.contenders))
        {
            self.progress.set_message(format!("connecting {name}"));
            let connected = session.start(contender.clone(), placement, self.needs);
            let connected = connected.with_context(|| format!("cannot start `{name}`"))?;
            entries.push(Entry {
                description: connected.description,
                plugin_name: connected.plugin_name,
                provider: connected.provider,
                longest_message: connected.longest_message,
                contender: contender.clone(),
                name,
            });
        }
        let end = |position: usize| End {
            rank: session.members[position],
            host: session.team.hosts[session.members[position]].name.clone(),
        };
        let setup = Setup {
            subject: Subject::new(ours),
            preferred_provider: None,
            device: ours.device.clone(),
            ranks: session.team.size(),
            pair: (!self.needs.is_collective).then(|| [0, 1].map(end)),
            placement,
            rounds: 0,
        };
        Ok((setup, entries))
    }
}
