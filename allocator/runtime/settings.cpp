#include "runtime/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <format>
#include <optional>
#include <ranges>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace spillway {
namespace {

/// Without the spaces and quotes that shells and .env files leave around it, in lower case.
std::string normalize(std::string_view text) {
  constexpr std::string_view kPadding = " \t\r\n\"'";
  text.remove_prefix(std::min(text.find_first_not_of(kPadding), text.size()));
  text = text.substr(0, text.find_last_not_of(kPadding) + 1);
  return text |
         std::views::transform([](unsigned char c) { return static_cast<char>(std::tolower(c)); }) |
         std::ranges::to<std::string>();
}

struct Unit {
  std::string_view name;
  double factor;
};

/// A number with one of the units, from 0 to `max_value` once multiplied out.
std::optional<double> parse_quantity(std::string_view text, std::initializer_list<Unit> units,
                                     double max_value) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  const auto* const unit = std::ranges::find(units, normalize({rest, text.end()}), &Unit::name);
  if (error != std::errc{} || unit == units.end()) return std::nullopt;
  number *= unit->factor;
  return number >= 0 && number <= max_value ? std::optional(number) : std::nullopt;
}

bool set_log(Settings& settings, std::string_view value) {
  constexpr std::array<std::string_view, 4> kLevels{"debug", "info", "warning", "off"};
  const auto* const level = std::ranges::find(kLevels, value == "warn" ? "warning" : value);
  if (level != kLevels.end()) settings.log = static_cast<LogLevel>(level - kLevels.begin());
  return level != kLevels.end();
}

bool set_slack(Settings& settings, std::string_view value) {
  const auto share = parse_quantity(value, {{"%", 0.01}, {"", 1}}, 0.5);
  if (share) settings.config.slack = *share;
  return share.has_value();
}

bool set_wait(Settings& settings, std::string_view value) {
  constexpr double kDay = 24 * 3.6e6;
  const auto milliseconds = parse_quantity(
      value,
      {{"ms", 1}, {"", 1e3}, {"s", 1e3}, {"sec", 1e3}, {"m", 6e4}, {"min", 6e4}, {"h", 3.6e6}},
      kDay);
  if (milliseconds) {
    settings.config.timeout = std::chrono::milliseconds(static_cast<std::int64_t>(*milliseconds));
  }
  return milliseconds.has_value();
}

bool set_spill(Settings& settings, std::string_view value) {
  constexpr std::array<std::string_view, 3> kModes{"auto", "all", "off"};
  const auto* const mode = std::ranges::find(kModes, value);
  if (mode != kModes.end()) settings.config.spill = static_cast<SpillMode>(mode - kModes.begin());
  return mode != kModes.end();
}

bool set_max_slowdown(Settings& settings, std::string_view value) {
  settings.config.max_slowdown = parse_quantity(value, {{"", 1}, {"x", 1}}, 100).value_or(0);
  return settings.config.max_slowdown >= 1;
}

template <std::optional<Bytes> Config::* kField>
bool set_size(Settings& settings, std::string_view value) {
  return (settings.config.*kField = parse_size(value)).has_value();
}

bool add_movable(Settings& settings, std::string_view value) {
  const auto in_a_name = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; };
  settings.movable.emplace_back(value);
  return !value.empty() && std::ranges::all_of(value, in_a_name);
}

/// The number that `text` starts with, or 0.
unsigned parse_count(std::string_view text) {
  unsigned count = 0;
  std::from_chars(text.begin(), text.end(), count);
  return count;
}

/// `tasks_per_node` lists every node of a Slurm step: "2(x3),1" stands for 2, 2, 2 and 1.
unsigned parse_slurm_task_count(std::string_view tasks_per_node, unsigned node_index) {
  for (const auto piece : tasks_per_node | std::views::split(',')) {
    const std::string_view item(piece);
    const std::size_t repeat = item.find("(x");
    const unsigned node_count = repeat == item.npos ? 1 : parse_count(item.substr(repeat + 2));
    if (node_index < node_count) return parse_count(item);
    node_index -= node_count;
  }
  return 0;
}

struct Key {
  std::string_view name;
  std::string_view accepts;
  bool (*set)(Settings&, std::string_view value);
};

constexpr std::array kKeys{
    Key{.name = "log", .accepts = "debug, info, warning or off", .set = set_log},
    Key{.name = "slack", .accepts = "a share from 0% to 50%, such as 1%", .set = set_slack},
    Key{.name = "wait",
        .accepts = "a time of up to 24h, such as 500ms, 60s or 5min",
        .set = set_wait},
    Key{.name = "spill", .accepts = "auto, all or off", .set = set_spill},
    Key{.name = "max_slowdown",
        .accepts = "a factor from 1 to 100, such as 2.5",
        .set = set_max_slowdown},
    Key{.name = "host_limit",
        .accepts = "0, or a size from 1MiB to 32TiB, such as 40GiB",
        .set = set_size<&Config::host_limit>},
    Key{.name = "headroom",
        .accepts = "0, or a size from 1MiB to 32TiB, such as 2GiB",
        .set = set_size<&Config::headroom>},
    Key{.name = "movable",
        .accepts = "the name of one optimizer class, such as lion_pytorch.Lion",
        .set = add_movable},
};

/// The fewest characters to add, drop or change.
std::size_t compute_edit_distance(std::string_view from, std::string_view to) {
  auto row = std::views::iota(std::size_t{0}, to.size() + 1) | std::ranges::to<std::vector>();
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t changed = diagonal + (letter == to[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({changed, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

void apply_setting(Settings& settings, std::string_view item) {
  const std::size_t separator = std::min(item.find_first_of(":="), item.size());
  const std::string name = normalize(item.substr(0, separator));
  const std::string value = normalize(item.substr(std::min(separator + 1, item.size())));
  const auto* const key = std::ranges::find(kKeys, name, &Key::name);
  if (key == kKeys.end()) {
    const Key nearest = std::ranges::min(
        kKeys, {}, [&](const Key& it) { return compute_edit_distance(name, it.name); });
    throw std::invalid_argument(
        std::format("SPILLWAY_CONF: there is no setting {:?}. The nearest is {:?}, of {:n}", name,
                    nearest.name, kKeys | std::views::transform(&Key::name)));
  }
  if (!key->set(settings, value)) {
    throw std::invalid_argument(
        std::format("SPILLWAY_CONF: {} takes {}, not {:?}", name, key->accepts, value));
  }
}

}  // namespace

std::optional<Bytes> parse_size(std::string_view text) {
  constexpr double kK = 1024;
  std::string value = normalize(text);
  if (value.ends_with('b')) value.resize(value.size() - (value.ends_with("ib") ? 2 : 1));
  const auto bytes = parse_quantity(
      value, {{"k", kK}, {"m", kK * kK}, {"g", kK * kK * kK}, {"t", kK * kK * kK * kK}, {"", 1}},
      32 * kK * kK * kK * kK);
  if (!bytes || (*bytes > 0 && *bytes < kK * kK)) return std::nullopt;
  return Bytes{static_cast<std::uint64_t>(*bytes)};
}

Settings Settings::parse(std::string_view text) {
  Settings settings;
  for (const auto piece : text | std::views::split(',')) {
    const std::string item = normalize(std::string_view(piece));
    if (!item.empty()) apply_setting(settings, item);
  }
  return settings;
}

bool Settings::is_named_movable(std::string_view optimizer_class) const {
  // A class is often known by its package's name, though it lives in a module within.
  const std::string full = "." + normalize(optimizer_class);
  return std::ranges::any_of(movable, [&](const std::string& name) {
    const std::size_t last_dot = name.rfind('.') + 1;
    return full.ends_with("." + name.substr(last_dot)) &&
           full.starts_with("." + name.substr(0, last_dot));
  });
}

unsigned read_local_rank_count() {
  const auto read_variable = [](const char* name) -> std::string_view {
    const char* const value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  // Launchers nest, so the innermost comes first, and one that starts a single rank is skipped.
  for (const char* name : {
           "LOCAL_WORLD_SIZE",            // torchrun, accelerate and Ray Train
           "LOCAL_SIZE",                  // DeepSpeed
           "RAY_LOCAL_WORLD_SIZE",        // verl's Ray workers
           "OMPI_COMM_WORLD_LOCAL_SIZE",  // Open MPI
           "MV2_COMM_WORLD_LOCAL_SIZE",   // MVAPICH
           "MPI_LOCALNRANKS",             // MPICH and Intel MPI
       }) {
    if (const unsigned count = parse_count(read_variable(name)); count > 1) return count;
  }
  return std::max(1U, parse_slurm_task_count(read_variable("SLURM_STEP_TASKS_PER_NODE"),
                                             parse_count(read_variable("SLURM_NODEID"))));
}

const Settings& get_settings() {
  static const Settings parsed = [] {
    const char* const text = std::getenv("SPILLWAY_CONF");
    Settings found = Settings::parse(text != nullptr ? text : "");
    found.config.local_rank_count = read_local_rank_count();
    return found;
  }();
  return parsed;
}

}  // namespace spillway
