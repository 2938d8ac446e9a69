//! Lists of device names in the syntax of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`.

/// `[^][=]name[,name...]`: `^` turns the whole list into exclusions, and `=` makes every name
/// exact instead of a prefix. A name may end in `:PORT`.
#[derive(Debug)]
pub(crate) struct DeviceFilter {
    excludes: bool,
    exact: bool,
    entries: Vec<String>,
}

impl DeviceFilter {
    /// Reads a list of our own, which is refused if an entry could never match.
    ///
    /// It also takes the plugin's names for groups, such as `eth0+eth1` and `eth0+eth1@tcp`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut filter = Self::parse_as_nccl(text)?;
        // An interface's own name may hold a `+` or an `@`, so the whole entry stays too.
        let names = filter.entries.iter().flat_map(|entry| {
            let members = entry.split('@').next().unwrap_or(entry).split('+');
            members.chain([entry.as_str()])
        });
        filter.entries = names.map(str::to_owned).collect();
        let is_stray = |c: char| c.is_whitespace() || "^=*".contains(c);
        let can_match = |entry: &String| {
            !(entry.is_empty() || entry.starts_with(':') || entry.contains(is_stray))
        };
        filter.entries.iter().all(can_match).then_some(filter)
    }

    /// Reads a list that NCCL reads too, and so refuses nothing that NCCL takes. A list without
    /// names is `None`.
    pub fn parse_as_nccl(text: &str) -> Option<Self> {
        fn strip(text: &str, mark: char) -> (bool, &str) {
            let rest = text.trim_start().strip_prefix(mark);
            (rest.is_some(), rest.unwrap_or(text))
        }
        let (excludes, text) = strip(text, '^');
        let (exact, text) = strip(text, '=');
        let entries = text.split(',').map(str::trim).filter(|e| !e.is_empty());
        let entries: Vec<_> = entries.map(str::to_owned).collect();
        (!entries.is_empty()).then_some(Self {
            excludes,
            exact,
            entries,
        })
    }

    /// Whether the list says what to use, rather than what to avoid.
    pub fn includes(&self) -> bool {
        !self.excludes
    }

    /// Whether the list asks for `name` in full, and not just by a prefix.
    pub fn spells_out(&self, name: &str) -> bool {
        self.includes() && self.entries.iter().any(|entry| entry == name)
    }

    /// Whether a device may be used. With a `port` of `None`, any port in the list fits.
    ///
    /// An address alias such as `eth0:1` looks like a port, so an entry that is among the names
    /// of the `present` devices is taken as a name.
    pub fn admits(&self, name: &str, port: Option<u32>, present: &[String]) -> bool {
        let fits = |wanted: &str| name == wanted || !self.exact && name.starts_with(wanted);
        let is_listed = self.entries.iter().any(|entry| {
            if present.contains(entry) {
                return fits(entry);
            }
            // From NCCL 2.30, a rail and a plane may follow the port.
            let mut fields = entry.split(':');
            let device = fields.next().filter(|device| !device.is_empty());
            let wanted_port = fields.next().filter(|port| !port.is_empty());
            let ports = wanted_port.zip(port);
            device.is_some_and(fits)
                && ports.is_none_or(|(wanted, port)| wanted.parse() == Ok(port))
        });
        is_listed != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(filter: Option<DeviceFilter>, port: Option<u32>) -> String {
        let present = ["eth1", "eth1:1", "eth1:web", "eth10", "ib0"].map(String::from);
        let filter = filter.unwrap();
        let mut names = present.to_vec();
        names.retain(|name| filter.admits(name, port, &present));
        names.join(" ")
    }

    #[test]
    fn lists_read_as_nccl_reads_them() {
        for (list, expected) in [
            ("eth10", "eth10"),
            ("eth1, ib,", "eth1 eth1:1 eth1:web eth10 ib0"),
            ("=eth1,ib", "eth1"),
            ("^docker,eth1", "ib0"),
            ("^=eth1,ib", "eth1:1 eth1:web eth10 ib0"),
            ("ib0:1,eth:2", "ib0"),
            ("ib0:1:3:0,eth10::1", "eth10 ib0"),
        ] {
            assert_eq!(admitted(DeviceFilter::parse(list), Some(1)), expected);
        }
    }

    #[test]
    fn any_name_that_is_printed_selects_its_device() {
        for (list, expected) in [
            ("=eth1:1", "eth1:1"),
            ("eth1:web", "eth1:web"),
            ("^eth1:1,ib0", "eth1 eth1:web eth10"),
            ("=eth1+eth10@tcp", "eth1 eth10"),
            ("=eth1+ib0,eth10@tcp#2", "eth1 eth10 ib0"),
            ("=eth1:gone", ""),
        ] {
            assert_eq!(admitted(DeviceFilter::parse(list), Some(1)), expected);
        }
    }

    #[test]
    fn our_own_list_is_refused_if_it_could_match_nothing() {
        for list in [
            "", "^", "=,", "eth,^ib", "=^eth", "eth*", "a b", ":1", "@tcp",
        ] {
            assert!(DeviceFilter::parse(list).is_none(), "{list:?}");
        }
    }

    #[test]
    fn a_list_that_nccl_takes_is_not_refused() {
        for (list, expected) in [
            ("^eth,^ib", "ib0"),
            ("=eth1,=ib0", "eth1"),
            ("ib0:7,eth*,:1", "ib0"),
        ] {
            assert_eq!(admitted(DeviceFilter::parse_as_nccl(list), None), expected);
        }
    }
}
