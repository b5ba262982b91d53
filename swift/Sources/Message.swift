/// One part of a conversation. Encode a session's `history` to go on with it after a launch.
public struct Message: Codable, Equatable, Sendable {
  public enum Role: String, Codable, Sendable {
    case system, user, assistant, tool
  }

  public var role: Role
  public var content: String
  /// An assistant's, as the JSON list that the runner gave.
  public internal(set) var toolCalls: String?
  /// Of the call that a tool's message answers.
  public internal(set) var toolCallID: String?

  public init(_ role: Role, _ content: String) {
    self.role = role
    self.content = content
  }

  var json: String {
    var members = [("role", role.rawValue.quoted), ("content", content.quoted)]
    if let toolCalls { members.append(("tool_calls", toolCalls)) }
    if let toolCallID { members.append(("tool_call_id", toolCallID.quoted)) }
    return jsonObject(members)
  }
}

/// For a variable of the chat template, such as `["enable_thinking": false]`.
public enum TemplateValue: Sendable, ExpressibleByBooleanLiteral, ExpressibleByStringLiteral {
  case flag(Bool)
  case text(String)

  public init(booleanLiteral value: Bool) { self = .flag(value) }
  public init(stringLiteral value: String) { self = .text(value) }

  var json: String {
    switch self {
    case .flag(let flag): String(flag)
    case .text(let text): text.quoted
    }
  }
}
