//! The commands and examples under real `mpirun` (Open MPI) and real `torchrun`, which must be
//! on `PATH`. `srun` is imitated by its variables: no Slurm runs here.
//!
//! `scripts/dev test-launchers` installs the tools and runs this.

#[path = "support/ranks.rs"]
mod ranks;

use std::ffi::OsStr;
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ranks::{
    FABWIRE, Process, QUICK, example, fabwire, greetings, json, on_loopback, output_of_rank_zero,
    run, serve,
};

#[derive(Clone, Copy)]
enum Launcher {
    Mpirun,
    Torchrun,
    SrunVariables,
}

impl Launcher {
    /// The commands that make up a job: the launcher, or else each rank.
    fn commands(self, ranks: usize, program: &OsStr) -> Vec<Command> {
        let under = |tool, options: &str| {
            let mut command = on_loopback(tool);
            command.args(options.split_whitespace());
            command.arg(ranks.to_string()).arg(program);
            vec![command]
        };
        match self {
            Self::Mpirun => under(
                "mpirun",
                "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n",
            ),
            Self::Torchrun => under(
                "torchrun",
                "--no-python --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
                 --local-addr 127.0.0.1 --nproc-per-node",
            ),
            Self::SrunVariables => {
                static STEPS: AtomicUsize = AtomicUsize::new(0);
                let step = STEPS.fetch_add(1, Ordering::Relaxed);
                let task = |rank| {
                    let variables = [
                        ("SLURM_JOB_ID", process::id() as usize),
                        ("SLURM_STEP_ID", step),
                        ("SLURM_PROCID", rank),
                        ("SLURM_STEP_NUM_TASKS", ranks),
                        ("SLURM_STEP_NUM_NODES", 1),
                    ];
                    let mut command = on_loopback(program);
                    command.envs(variables.map(|(name, value)| (name, value.to_string())));
                    command
                };
                (0..ranks).map(task).collect()
            }
        }
    }

    fn run(self, ranks: usize, program: impl AsRef<OsStr>, arguments: &str) -> String {
        let mut commands = self.commands(ranks, program.as_ref());
        let start = |it: &mut Command| Process::start(it.args(arguments.split_whitespace()));
        output_of_rank_zero(commands.iter_mut().map(start))
    }

    /// A second report would spoil the JSON, so this also shows that rank 0 alone prints.
    fn runs_everything(self) {
        let bench = format!("bench --pattern pingpong --sizes 8 {QUICK}");
        assert_eq!(json(&self.run(2, FABWIRE, &bench))["results"][0]["size"], 8);

        let bench = format!("bench --pattern allreduce,alltoall --sizes 8,100k {QUICK}");
        assert_eq!(json(&self.run(3, FABWIRE, &bench))["setup"]["ranks"], 3);

        let tune = "tune --eager-max-size 256 --rounds 6 --iterations 2 --json";
        assert_eq!(json(&self.run(2, FABWIRE, tune))["format"], "fabwire-tune");

        let links = json(&self.run(3, FABWIRE, "links --slow-below 1 --json"));
        assert_eq!(links["setup"]["ranks"], 3);

        assert_eq!(self.run(4, example("ring"), ""), greetings(4));
    }

    fn keeps_jobs_apart(self) {
        thread::scope(|scope| {
            for ranks in [2, 3, 3] {
                scope.spawn(move || {
                    assert_eq!(self.run(ranks, example("ring"), ""), greetings(ranks))
                });
            }
        });
    }
}

#[test]
fn bench_tune_and_the_example_run_under_mpirun() {
    Launcher::Mpirun.runs_everything();
}

#[test]
fn bench_tune_and_the_example_run_under_torchrun() {
    Launcher::Torchrun.runs_everything();
}

#[test]
fn bench_tune_and_the_example_run_with_the_variables_of_srun() {
    Launcher::SrunVariables.runs_everything();
}

#[test]
fn simultaneous_jobs_on_one_host_do_not_mix() {
    Launcher::Mpirun.keeps_jobs_apart();
    Launcher::Torchrun.keeps_jobs_apart();
    Launcher::SrunVariables.keeps_jobs_apart();
}

#[test]
fn one_launch_can_run_several_programs_in_turn() {
    let mut mpirun = Launcher::Mpirun.commands(3, "/bin/sh".as_ref()).remove(0);
    mpirun.args(["-c", "$0 && $0 && $0"]).arg(example("ring"));
    assert_eq!(run(&mut mpirun).output(), greetings(3).repeat(3));
}

#[test]
fn launched_ranks_meet_on_a_server_that_is_already_there() {
    let (_server, address) = serve(&mut fabwire("bootstrap --bootstrap 127.0.0.1:0"));
    let bench = format!("bench --pattern allreduce --sizes 8 {QUICK} --bootstrap {address}");
    let report = json(&Launcher::Mpirun.run(3, FABWIRE, &bench));
    assert_eq!(report["setup"]["ranks"], 3);
}

#[test]
fn the_example_runs_alone_too() {
    let output = run(&mut on_loopback(example("ring"))).output();
    assert_eq!(output, greetings(1));
}
