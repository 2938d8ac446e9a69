//! `fabwire run` and `fabwire env`: give a job the variables that make NCCL use fabwire.

mod variables;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::ValueHint;
use fabwire::internal::misread_variables;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND",
          value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Becomes the command, which so keeps this process's id, signals and exit status.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let program = &arguments.command[0];
    let mut command = Command::new(program);
    for misread in misread_variables() {
        match misread.meant {
            Some(value) => command.env(misread.name, value),
            None => command.env_remove(misread.name),
        };
    }
    command.envs(variables::for_this_host()?);
    let error = command.args(&arguments.command[1..]).exec();
    let advice = advice(Path::new(program), &error);
    crate::complain(
        "error",
        format_args!("cannot run {program:?}: {error}{advice}"),
    );
    // As shells and env(1) do.
    Ok(match error.kind() {
        ErrorKind::NotFound => 127.into(),
        _ => 126.into(),
    })
}

fn advice(program: &Path, error: &io::Error) -> &'static str {
    let has = |byte| program.as_os_str().as_bytes().contains(&byte);
    match error.kind() {
        ErrorKind::NotFound if program.is_file() && has(b'/') => {
            ". The file exists, so the interpreter that it names does not; a script saved with \
             Windows line endings fails in this way"
        }
        ErrorKind::NotFound if program.is_file() => ". It is not on PATH; put ./ before its name",
        ErrorKind::NotFound if has(b'=') => ". Put NAME=VALUE before `fabwire run`",
        ErrorKind::NotFound if has(b' ') => {
            ". No shell reads the command; leave out the quotes, or use `sh -c`"
        }
        _ => "",
    }
}

/// Prints the variables for a POSIX shell.
pub fn print_exports() -> Result<ExitCode> {
    let mut script = Vec::new();
    // No shell can set a name with other characters, and it would run them as code.
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    for misread in misread_variables().iter().filter(|it| is_name(&it.name)) {
        script.extend(match &misread.meant {
            Some(value) => export(&misread.name, value.as_ref())?,
            None => format!("unset {}\n", misread.name).into(),
        });
    }
    for (name, value) in variables::for_this_host()? {
        script.extend(export(name, &value)?);
    }
    crate::print(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn export(name: &str, value: &OsStr) -> Result<Vec<u8>> {
    let value = shlex::bytes::try_quote(value.as_bytes())?;
    Ok([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat())
}
