// The Trace Event Format: a rank is a process, ops and waits are complete events on its one thread,
// and collectives, which overlap, are asynchronous events. Times are microseconds.

#include <nlohmann/json.hpp>

#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/inspect/trace.h"

namespace tessera {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kName = "save_chrome_trace";

int64_t nanoseconds(Trace::Time time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time.time_since_epoch()).count();
}

int64_t first_time(const Trace& trace) {
  Trace::Time first = std::chrono::system_clock::now();
  if (!trace.ops().empty()) first = std::min(first, trace.ops()[0].started_at);
  if (!trace.collectives().empty()) first = std::min(first, trace.collectives()[0].started_at);
  if (!trace.actions().empty()) first = std::min(first, trace.actions()[0].started_at);
  return nanoseconds(first);
}

/// The rank's events, each followed by a comma.
std::string events_of(const Trace& trace, const World& world, int64_t origin) {
  const int rank = world.rank();
  std::string events;
  const auto add = [&](Json event) {
    // Perfetto takes process 0 for the system's idle task.
    event["pid"] = event["tid"] = rank + 1;
    events += event.dump(-1, ' ', false, Json::error_handler_t::replace) + ",\n";
  };
  const auto at = [&](Trace::Time time) {
    return static_cast<double>(nanoseconds(time) - origin) / 1e3;
  };
  const auto slice = [&](const std::string& name, const char* kind, Trace::Time start,
                         Trace::Time end, const Json& args) {
    const double length = static_cast<double>(nanoseconds(end) - nanoseconds(start)) / 1e3;
    add({{"ph", "X"},
         {"name", name},
         {"cat", kind},
         {"ts", at(start)},
         {"dur", std::max(length, 0.0)},
         {"args", args}});
  };
  // Perfetto sorts the tracks by name, and writes the number of the process after it.
  const std::string track =
      detail::text("rank {:0{}}, track", rank, std::to_string(world.size() - 1).size());
  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", track}}}});
  add({{"ph", "M"}, {"name", "process_sort_index"}, {"args", {{"sort_index", rank}}}});
  add({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", "ops"}}}});

  for (const Trace::Action& action : trace.actions()) {
    slice(detail::text("{} {}", action.name, action.micro_batch), "pipeline", action.started_at,
          action.done_at, {{"stage", action.stage}, {"micro_batch", action.micro_batch}});
  }
  std::vector<Json> args;
  for (const Trace::Op& op : trace.ops()) args.push_back({{"module", op.module}});
  for (const Trace::Redistribution& move : trace.redistributions()) {
    if (!move.op) continue;
    args[*move.op]["redistributions"].push_back(
        {{"from", move.from}, {"to", move.to}, {"received_bytes", move.received_bytes}});
  }
  for (size_t i = 0; i < args.size(); ++i) {
    const Trace::Op& op = trace.ops()[i];
    slice(op.name, "op", op.started_at, op.done_at, args[i]);
  }
  int number = 0;
  for (const Trace::Collective& collective : trace.collectives()) {
    Json about = {{"module", collective.module},
                  {"serves", collective.serves},
                  {"mesh_dims", collective.mesh_dims},
                  {"ranks", detail::describe_ranks(collective.ranks)},
                  {"received_bytes", collective.received_bytes}};
    if (collective.redistribution) {
      about["from"] = trace.redistributions()[*collective.redistribution].from;
      about["to"] = trace.redistributions()[*collective.redistribution].to;
    }
    Json edge = {{"name", collective.name},
                 {"cat", "collective"},
                 {"id2", {{"local", detail::text("{:#x}", ++number)}}}};
    const Trace::Time end = collective.done_at.value_or(collective.started_at);
    for (const auto& [phase, time] : {std::pair{"b", collective.started_at}, {"e", end}}) {
      edge["ph"] = phase;
      edge["ts"] = at(time);
      edge["args"] = *phase == 'b' ? about : Json::object();
      add(edge);
    }
    if (collective.awaited_at && collective.done_at) {
      slice("wait for " + collective.name, "wait", *collective.awaited_at, end, about);
    }
  }
  return events;
}

void write_file(const std::string& path, std::string_view events) {
  events.remove_suffix(2);
  try {
    detail::write_atomically(
        path, detail::text("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", events));
  } catch (const Error& error) {
    detail::fail("{}: {}; give a path in a folder that can be written", kName, error.what());
  }
}

}  // namespace

void save_chrome_trace(const World& world, const std::string& path, const Trace& trace) {
  // Saving is no part of any trace.
  const detail::Scoped<std::vector<detail::EventSink*>> unwatched(RankContext::current().sinks, {});
  const Communicator all = world.communicator();
  const int64_t origin = detail::reduce_numbers(kName, all, {first_time(trace)}, ReduceOp::min)[0];
  const std::string events = events_of(trace, world, origin);
  if (world.is_dry_run()) return write_file(path, events);
  const Tensor own = Tensor::from(std::vector<uint8_t>(events.begin(), events.end()));
  const Tensor joined =
      all.gather(own, 0, detail::gather_numbers(kName, all, {own.numel()})).wait();
  detail::on_every_rank(world, [&] {
    if (world.rank() != 0) return;
    write_file(
        path, {reinterpret_cast<const char*>(joined.bytes()), static_cast<size_t>(joined.numel())});
  });
}

}  // namespace tessera
