//! Which device of each rank belongs to which rail.

use anyhow::{Result, anyhow};
use fabwire::{Config, Device};
use serde::{Deserialize, Serialize};

use crate::harness::cores::Allowance;
use crate::harness::site::Site;
use crate::harness::team::Team;

/// One of a rank's usable devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Nic {
    name: String,
    speed_mbps: Option<u64>,
}

/// What a rank tells the others.
#[derive(Serialize, Deserialize)]
struct Inventory {
    allowance: Allowance,
    /// The error, if it has no usable device.
    fabric: Result<(Site, Vec<Nic>), String>,
}

/// One device on each rank.
pub struct Rail {
    pub name: String,
    /// The fastest that any of its devices claims to be.
    pub speed_mbps: Option<u64>,
    /// This rank's device and the settings for it, or why it has none.
    pub own: Result<(Device, Config), String>,
}

pub struct Rails {
    pub list: Vec<Rail>,
    /// That of a rank with the most devices, of those on the provider that most ranks chose.
    pub site: Site,
    /// Of each rank.
    pub allowances: Vec<Allowance>,
}

/// A rank that lacks a device, or fell back to another provider, is a finding and not an error.
pub fn agree(team: &Team, provider: Option<&str>) -> Result<Rails> {
    let ours = discover(provider, team.is_local()).map_err(|error| format!("{error:#}"));
    let describe = |device: &Device| Nic {
        name: device.name().to_owned(),
        speed_mbps: device.speed_mbps(),
    };
    let fabric = ours.as_ref().map_err(String::clone);
    let all = team.gather(&Inventory {
        allowance: Allowance::of_this_process()?,
        fabric: fabric.map(|(site, _, all)| (site.clone(), all.iter().map(describe).collect())),
    })?;

    let usable = || all.iter().filter_map(|it| it.fabric.as_ref().ok());
    let users = |site: &Site| usable().filter(|it| it.0.provider == site.provider).count();
    let model = usable()
        .rev()
        .max_by_key(|(site, nics)| (users(site), nics.len()));
    let Some((site, model)) = model else {
        return Err(anyhow!(ours.err().unwrap_or_default()));
    };
    let alike = || usable().filter(|it| it.0.provider == site.provider);
    let own = |rail: usize| {
        let (own_site, config, devices) = ours.as_ref().map_err(String::clone)?;
        if own_site.provider != site.provider {
            let (own, usual) = (&own_site.provider, &site.provider);
            return Err(format!("it has only {own}, where others have {usual}"));
        }
        let nics: Vec<Nic> = devices.iter().map(describe).collect();
        let missing = || format!("it has no usable device like {}", model[rail].name);
        let device = &devices[position(&nics, model, rail).ok_or_else(missing)?];
        Ok((device.clone(), config.clone()))
    };
    let rail = |rail: usize| {
        let members = alike().filter_map(|(_, nics)| Some(&nics[position(nics, model, rail)?]));
        Rail {
            name: model[rail].name.clone(),
            speed_mbps: members.filter_map(|nic| nic.speed_mbps).max(),
            own: own(rail),
        }
    };
    Ok(Rails {
        list: (0..model.len()).map(rail).collect(),
        site: site.clone(),
        allowances: all.iter().map(|it| it.allowance.clone()).collect(),
    })
}

fn discover(provider: Option<&str>, is_local: bool) -> Result<(Site, Config, Vec<Device>)> {
    let site = Site::survey(provider, is_local)?;
    let config = site.config()?.rails(1);
    let devices = Device::discover(&config)?;
    Ok((site, config, devices))
}

/// Which of `nics` is on the rail of `model[rail]`. Names count where they are the model's, so
/// that a device which is missing or has trained slow does not shift those after it.
fn position(nics: &[Nic], model: &[Nic], rail: usize) -> Option<usize> {
    match (nics.iter()).all(|nic| model.iter().any(|it| it.name == nic.name)) {
        true => nics.iter().position(|nic| nic.name == model[rail].name),
        false => (rail < nics.len()).then_some(rail),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_pair_up_by_name_where_they_can_and_else_by_position() {
        let nics = |names: &str| {
            let speed_mbps = None;
            let nic = |name: &str| Nic {
                name: name.into(),
                speed_mbps,
            };
            Vec::from_iter(names.split(' ').map(nic))
        };
        let rails = |names| [0, 1, 2].map(|rail| position(&nics(names), &nics("a b c"), rail));
        assert_eq!(rails("c a"), [Some(1), None, Some(0)]);
        assert_eq!(rails("x y"), [Some(0), Some(1), None]);
    }
}
