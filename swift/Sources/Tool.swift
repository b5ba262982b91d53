import Foundation

/// A closure that the model may call. Its result goes back to the model as text.
public struct Tool: Sendable {
  public let name: String
  let definition: @Sendable () throws -> String
  let run: @Sendable (Data) async throws -> String

  /// The arguments' schema is that of their type, unless `parameters` gives one.
  public init<Arguments: Decodable & Sendable>(
    name: String, description: String, parameters: String? = nil,
    run: @escaping @Sendable (Arguments) async throws -> String
  ) {
    self.name = name
    definition = {
      let function = jsonObject([
        ("name", name.quoted), ("description", description.quoted),
        ("parameters", try parameters ?? jsonSchema(of: Arguments.self)),
      ])
      return jsonObject([("type", "function".quoted), ("function", function)])
    }
    self.run = { data in
      let arguments: Arguments
      do {
        arguments = try jsonDecoder().decode(Arguments.self, from: data)
      } catch {
        throw LanguageModelError.badToolCall("\(name) refused its arguments: \(error) Ask again.")
      }
      return try await run(arguments)
    }
  }

  /// One with no arguments.
  public init(
    name: String, description: String, run: @escaping @Sendable () async throws -> String
  ) {
    struct Nothing: Decodable {}
    self.init(name: name, description: description) { (_: Nothing) in try await run() }
  }
}

public enum ToolChoice: Equatable, Sendable {
  /// The model decides.
  case auto
  case never
  /// It must begin with a call.
  case required
  case named(String)

  var text: String {
    switch self {
    case .auto: "auto"
    case .never: "none"
    case .required: "required"
    case .named(let name): name
    }
  }
}

struct ToolCall {
  let id: String
  let name: String
  let arguments: Data

  static func all(in list: String) throws -> [ToolCall] {
    let calls = try JSONSerialization.jsonObject(with: Data(list.utf8)) as? [[String: Any]]
    return try (calls ?? []).map { call in
      let function = call["function"] as? [String: Any] ?? [:]
      return ToolCall(
        id: call["id"] as? String ?? "", name: function["name"] as? String ?? "",
        arguments: try JSONSerialization.data(withJSONObject: function["arguments"] ?? [:]))
    }
  }
}
