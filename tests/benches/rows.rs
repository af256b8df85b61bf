//! What is measured.

/// Where a row is measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    /// This machine, which needs no RDMA.
    Host,
    Rxe,
    Siw,
}

impl Site {
    pub fn title(self) -> &'static str {
        match self {
            Self::Host => "The direct device",
            Self::Rxe => "Beside rxe",
            Self::Siw => "Beside siw",
        }
    }
}

/// What serves the device while a command runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Server {
    Stock,
    Ferroce,
    Direct,
    /// The direct device, under `ferroce check`.
    Checked,
    /// The direct device, where only it may reach a program's memory.
    UnderYama,
}

/// A bash command that prints samples, one a line.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    pub server: Server,
    pub command: String,
}

#[derive(Clone, Copy)]
pub struct Unit {
    pub name: &'static str,
    pub more_is_better: bool,
}

const NS: Unit = Unit {
    name: "ns",
    more_is_better: false,
};
const US: Unit = Unit {
    name: "us",
    more_is_better: false,
};
const KIB: Unit = Unit {
    name: "KiB",
    more_is_better: false,
};
const MIB_S: Unit = Unit {
    name: "MiB/s",
    more_is_better: true,
};
const MILLION_S: Unit = Unit {
    name: "M/s",
    more_is_better: true,
};

/// A subject, which is ferroce unless the name says otherwise, against a baseline.
pub struct Row {
    pub name: String,
    pub site: Site,
    pub unit: Unit,
    pub baseline: Probe,
    pub subject: Probe,
    /// How many times better the subject is meant to be.
    pub target: Option<f64>,
}

/// A command, and the unit of what it prints.
type Measure = (String, Unit);

impl Row {
    fn new(name: &str, (command, unit): Measure) -> Self {
        Self {
            name: name.into(),
            site: Site::Rxe,
            unit,
            baseline: Probe {
                server: Server::Stock,
                command: command.clone(),
            },
            subject: Probe {
                server: Server::Ferroce,
                command,
            },
            target: Some(1.0),
        }
    }

    fn target(mut self, ratio: f64) -> Self {
        self.target = Some(ratio);
        self
    }

    /// Takes an option away from the baseline.
    fn baseline_without(mut self, option: &str) -> Self {
        self.baseline.command = self.baseline.command.replace(&format!(" {option}"), "");
        self
    }

    /// Compares with ferroce's own plain call.
    fn against_classic(mut self, option: &str) -> Self {
        self.baseline.server = Server::Ferroce;
        self.baseline_without(option)
    }

    fn direct(mut self) -> Self {
        self.subject.server = Server::Direct;
        self
    }

    /// Puts another program in the baseline's place.
    fn against(mut self, command: String) -> Self {
        self.baseline = Probe {
            server: Server::Stock,
            command,
        };
        self
    }

    /// Compares two ways of running the same command, and names the second.
    fn between(mut self, baseline: Server, subject: Server, name: &str) -> Self {
        (self.baseline.server, self.subject.server) = (baseline, subject);
        self.name = format!("{},{name}", self.name);
        self
    }

    /// Runs both sides through a function of `measure.sh`.
    fn wrapped(mut self, function: &str) -> Self {
        self.name = format!("{},{function}", self.name);
        for probe in [&mut self.baseline, &mut self.subject] {
            probe.command = format!("{function} {}", probe.command);
        }
        self
    }

    fn untargeted(mut self) -> Self {
        self.target = None;
        self
    }
}

pub fn all() -> Vec<Row> {
    let groups = [
        ("host", Site::Host, host()),
        ("calls", Site::Rxe, calls()),
        ("classic", Site::Rxe, against_classic()),
        ("control", Site::Rxe, control()),
        ("perftest", Site::Rxe, perftests(Load::RXE, "")),
        ("direct", Site::Rxe, direct()),
        ("siw_calls", Site::Siw, siw_calls()),
        ("siw_perftest", Site::Siw, perftests(Load::SIW, " -R")),
    ];
    let rows = groups.into_iter().flat_map(|(group, site, rows)| {
        rows.into_iter().map(move |row| Row {
            name: format!("{group}/{}", row.name),
            site,
            ..row
        })
    });
    rows.collect()
}

/// A row of tests/programs/verbs-bench, named after its arguments.
fn verbs(arguments: &str, unit: Unit) -> Row {
    let name = arguments.split(' ').map(|word| word.trim_end_matches("=1"));
    Row::new(
        &Vec::from_iter(name).join(","),
        (format!("verbs-bench {arguments}"), unit),
    )
}

fn call(arguments: &str) -> Row {
    verbs(arguments, NS)
}

/// The calls that both kinds of device have, after their headline rows.
fn common_calls() -> impl Iterator<Item = Row> {
    let plain = [
        "send inlined=1",
        "send list=16",
        "send write=1",
        "send threads=2",
        "recv list=16",
        "recv srq=1",
        "recv threads=2",
        "poll",
        "empty_poll threads=2",
    ];
    // Stock has no thread domains.
    let in_domain = [
        "send domain=1",
        "recv domain=1",
        "poll list=16 domain=1",
        "empty_poll domain=1",
    ];
    let in_domain = in_domain.map(|arguments| call(arguments).baseline_without("domain=1"));
    plain.map(call).into_iter().chain(in_domain)
}

const EXTENDED: [&str; 5] = [
    "send extended=1",
    "send inlined=1 extended=1",
    "send list=16 extended=1",
    "poll list=16 extended=1",
    "empty_poll extended=1",
];

fn calls() -> Vec<Row> {
    let mut rows = vec![
        call("send").target(15.0),
        call("empty_poll").target(2.5),
        call("recv").target(1.8),
        call("poll list=16").target(1.2),
    ];
    rows.extend(common_calls());
    rows.extend(["send sges=8", "recv sges=8", "send ud=1"].map(call));
    rows.extend(EXTENDED.map(call));
    rows
}

fn against_classic() -> Vec<Row> {
    let mut rows =
        Vec::from(EXTENDED.map(|arguments| call(arguments).against_classic("extended=1")));
    rows.push(call("recv srq=1").against_classic("srq=1"));
    rows
}

fn siw_calls() -> Vec<Row> {
    let mut rows = vec![
        call("send"),
        call("empty_poll").target(2.0),
        call("recv"),
        call("poll list=16"),
    ];
    rows.extend(common_calls());
    rows.extend(["send sges=4", "recv sges=4"].map(call));
    // libsiw has no extended calls.
    rows.extend(EXTENDED.map(|arguments| call(arguments).baseline_without("extended=1")));
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(arguments, US)));
    rows
}

const LIFE_CYCLES: [&str; 5] = ["create_qp", "destroy_qp", "reg_mr", "dereg_mr", "cq"];

fn control() -> Vec<Row> {
    let mut rows = vec![
        Row::new(
            "start_up",
            ("for _ in {1..5}; do verbs-bench start_up; done".into(), US),
        ),
        verbs("memory", KIB),
        verbs("connect_qp", US),
    ];
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(arguments, US)));
    rows.extend(LIFE_CYCLES.map(|arguments| verbs(&format!("{arguments} crowd=1000"), US)));
    rows.extend(["send crowd=1000", "empty_poll crowd=1000"].map(call));
    rows
}

const KIB_64: u32 = 64 << 10;

/// How much a run of perftest moves: at most these bytes, and these messages.
#[derive(Clone, Copy)]
struct Load(u64, u32);

impl Load {
    const RXE: Self = Self(64 << 20, 10_000);
    /// siw is six times as fast as rxe.
    const SIW: Self = Self(256 << 20, 10_000);
    /// The direct device in a guest. At rxe's load, it would be timed mostly as it warms up.
    const DIRECT: Self = Self(512 << 20, 100_000);
    const HOST: Self = Self(4 << 30, 2_000_000);

    fn count(self, bytes: u32) -> u32 {
        (self.0 / u64::from(bytes)).clamp(10, self.1.into()) as u32
    }
}

/// A row of perftest: the rate of small messages, the bandwidth of large ones, or median latency.
fn perftest(load: Load, test: &str, bytes: u32, options: &str) -> Row {
    let count = load.count(bytes);
    let (column, unit, count, flags) = match test.ends_with("lat") {
        // A latency with events is a hundred times as long.
        true if options.contains("-e") => (5, US, count.min(10_000) / 10, ""),
        true => (5, US, count / 10, ""),
        false if bytes <= 64 => (5, MILLION_S, count, " --noPeak"),
        false => (4, MIB_S, count, " --noPeak"),
    };
    // perftest's count is for each QP.
    let count = if options.contains("-q 64") {
        count / 64
    } else {
        count
    };
    let size = match bytes {
        0..1024 => format!("{bytes}B"),
        1024..0x10_0000 => format!("{}KiB", bytes >> 10),
        _ => format!("{}MiB", bytes >> 20),
    };
    let name = format!(
        "{test},{size}{}",
        options.replace(" -", ",-").replace(' ', "")
    );
    // Atomics have one size, and refuse to be told it.
    let size = if test.starts_with("atomic") {
        String::new()
    } else {
        format!(" -s {bytes}")
    };
    let command = format!("perftest {column} ib_{test}{size} -n {count}{flags}{options}");
    Row::new(&name, (command, unit))
}

fn perftests(load: Load, options: &str) -> Vec<Row> {
    let perftest = |test: &str, bytes, options| perftest(load, test, bytes, options);
    let mut rows = Vec::new();
    for operation in ["send", "write", "read"] {
        let sizes = [64, 4 << 10, KIB_64, 1 << 20];
        rows.extend(sizes.map(|bytes| perftest(&format!("{operation}_bw"), bytes, options)));
        rows.push(perftest(&format!("{operation}_lat"), 64, options));
    }
    // Stock against itself, which shows how much a ratio owes to chance.
    let row = perftest("write_bw", KIB_64, options);
    let mut again = row
        .between(Server::Stock, Server::Stock, "stock_again")
        .untargeted();
    again.subject.command += " # again";
    rows.push(again);
    rows
}

/// The direct device against stock on the kernel's, in one guest.
fn direct() -> Vec<Row> {
    let on_both = |test, bytes, options| {
        let on_stock = perftest(Load::RXE, test, bytes, options).baseline.command;
        perftest(Load::DIRECT, test, bytes, options).against(on_stock)
    };
    let rows = [
        on_both("write_bw", KIB_64, "").target(15.0),
        on_both("read_bw", KIB_64, "").target(15.0),
        on_both("send_bw", KIB_64, "").target(15.0),
        on_both("send_bw", 64, "").target(20.0),
        on_both("send_lat", 64, "").target(10.0),
        on_both("write_bw", 64, "").target(5.0),
        on_both("write_lat", 64, "").target(5.0),
        on_both("send_bw", 1024, " -c UD").target(2.0),
        on_both("send_lat", 64, " -c UD").target(2.0),
        on_both("atomic_bw", 8, "").target(2.0),
        on_both("atomic_lat", 8, "").target(2.0),
        Row::new("rping", ("rping_round 1000".into(), US)).target(2.0),
        Row::new("connect", ("connections 200".into(), US)).target(2.0),
        on_both("read_lat", 64, ""),
        on_both("send_lat", 64, " -e"),
        on_both("write_bw", 1 << 20, ""),
        Row::new("rping,60KiB", ("rping_round 200 -S 61440".into(), US)),
    ];
    let controls = LIFE_CYCLES.map(|arguments| verbs(arguments, US));
    let mut rows = Vec::from_iter(rows.into_iter().chain(controls).map(Row::direct));
    let yama = perftest(Load::DIRECT, "write_bw", KIB_64, "").between(
        Server::Direct,
        Server::UnderYama,
        "yama",
    );
    rows.push(yama.target(1.0 / 3.0));
    rows
}

/// The direct device against bare `process_vm_writev` of one buffer.
fn against_the_call(test: &str, bytes: u32, options: &str) -> Row {
    let row = perftest(Load::HOST, test, bytes, options).direct();
    let calls = format!("$1 * 2^20 / {bytes}e6");
    let figure = match row.unit.name {
        "M/s" => calls,
        "us" => format!("1 / ({calls})"),
        _ => "$1".into(),
    };
    row.against(format!(
        "verbs-bench vm_write size={bytes} | awk '{{ print {figure} }}'"
    ))
}

/// The direct device's sends against UCX's tagged messages over shared memory.
fn against_ucx(test: &str, bytes: u32, options: &str) -> Row {
    let (row, count) = (
        perftest(Load::HOST, test, bytes, options).direct(),
        Load::HOST.count(bytes),
    );
    let command = match row.unit.name {
        "M/s" => format!("ucx 8 -t tag_bw -s {bytes} -n {count} | awk '{{ print $1 / 1e6 }}'"),
        // The median, as for perftest.
        "us" => format!("ucx 2 -t tag_lat -s {bytes} -n {}", count / 10),
        _ => format!("ucx 6 -t tag_bw -s {bytes} -n {count} -w {}", count / 10),
    };
    row.against(command)
}

fn host() -> Vec<Row> {
    let mut rows = vec![
        against_the_call("write_bw", KIB_64, "").target(1.2),
        against_the_call("read_bw", KIB_64, "").target(1.2),
        against_the_call("write_bw", 4 << 10, "").target(3.0),
        against_the_call("write_bw", 64, "").target(3.0),
        against_ucx("send_bw", KIB_64, "").target(1.2),
        against_ucx("send_bw", 64, "").target(1.5),
        against_ucx("send_lat", 64, ""),
        against_the_call("write_lat", 64, "").target(1.0 / 1.5),
        against_the_call("write_bw", KIB_64, " --mmap").target(3.0),
    ];
    let with_options = [
        ("send_bw", KIB_64, " -e"),
        ("write_bw", KIB_64, " -R"),
        ("write_bw", KIB_64, " -b"),
        ("send_bw", KIB_64, " --use-srq"),
        ("write_bw", KIB_64, " -c UC"),
        ("write_bw", KIB_64, " -q 64"),
        ("write_bw", 8 << 20, ""),
    ];
    rows.extend(
        with_options
            .map(|(test, bytes, options)| against_the_call(test, bytes, options).target(0.8)),
    );
    let others = [
        against_the_call("write_bw", 1000, ""),
        against_the_call("write_bw", 1 << 20, ""),
        against_the_call("read_bw", 64, ""),
        against_the_call("read_lat", 64, ""),
        against_the_call("atomic_lat", 8, ""),
        against_ucx("send_bw", 300, ""),
        against_ucx("send_bw", 16 << 10, ""),
        against_ucx("send_bw", 64, " -c UD"),
        against_ucx("send_bw", 64, " --use-srq"),
        against_ucx("send_lat", 4 << 10, ""),
        against_ucx("send_lat", 64, " -e"),
        against_ucx("send_bw", KIB_64, "").wrapped("crowd"),
        against_the_call("send_bw", KIB_64, "").wrapped("on_one_core"),
        against_the_call("send_lat", 64, "").wrapped("on_one_core"),
    ];
    rows.extend(others.map(Row::untargeted));
    for (test, bytes) in [("write_bw", KIB_64), ("send_bw", 64), ("send_lat", 64)] {
        let row =
            perftest(Load::HOST, test, bytes, "").between(Server::Direct, Server::Checked, "check");
        rows.push(row.target(1.0 / 3.0));
    }
    for arguments in ["send extended=1", "poll list=16 extended=1"] {
        let mut row = call(arguments)
            .baseline_without("extended=1")
            .direct()
            .untargeted();
        row.baseline.server = Server::Direct;
        rows.push(row);
    }
    rows
}
