import CAneLlama

/// What is nil takes the model's own setting.
public struct GenerationOptions: Sendable {
  public enum Eviction: Sendable {
    /// A full cache drops the oldest tokens after the sinks.
    case sinks
    /// Or, in each head, those with the most ordinary keys.
    case keyDiff
  }

  /// 0 is greedy.
  public var temperature: Double?
  public var topP: Double?
  public var topK: Int?
  public var minP: Double?
  public var repetitionPenalty: Double?
  /// New tokens at most. In a chat, nil is as many as cannot evict the question.
  public var maxTokens: Int?
  /// Nil is a random one.
  public var seed: UInt64?
  /// Texts to end before.
  public var stop: [String]
  /// Prompt plus output. Nil is the file's limit, or in a chat none.
  public var maxSequenceLength: Int?
  /// First tokens that are never evicted.
  public var sinks: Int?
  public var eviction = Eviction.sinks
  public var speculation = true

  public init(
    temperature: Double? = nil, topP: Double? = nil, topK: Int? = nil, minP: Double? = nil,
    repetitionPenalty: Double? = nil, maxTokens: Int? = nil, seed: UInt64? = nil,
    stop: [String] = []
  ) {
    self.temperature = temperature
    self.topP = topP
    self.topK = topK
    self.minP = minP
    self.repetitionPenalty = repetitionPenalty
    self.maxTokens = maxTokens
    self.seed = seed
    self.stop = stop
  }

  /// Without the stop texts.
  func params() throws -> ane_llama_params {
    // In C these values stand for a default.
    func count(_ value: Int?, _ name: String, least: Int) throws -> Int32? {
      guard let value else { return nil }
      if value >= least { return Int32(clamping: value) }
      throw LanguageModelError.badArgument("\(name) must be \(least) or more, or nil.")
    }
    var params = ane_llama_default_params()
    params.temperature = temperature ?? params.temperature
    params.top_p = topP ?? params.top_p
    params.min_p = minP ?? params.min_p
    params.repetition_penalty = repetitionPenalty ?? params.repetition_penalty
    params.top_k = try count(topK, "topK", least: 0) ?? params.top_k
    params.n_steps = try count(maxTokens, "maxTokens", least: 1) ?? 0
    params.max_seq_length = try count(maxSequenceLength, "maxSequenceLength", least: 1) ?? 0
    params.n_sinks = try count(sinks, "sinks", least: 0) ?? params.n_sinks
    params.eviction = eviction == .sinks ? ANE_LLAMA_EVICT_SINKS : ANE_LLAMA_EVICT_KEYDIFF
    params.seed = seed ?? 0
    params.use_seed = seed != nil
    params.speculation = speculation
    return params
  }
}
