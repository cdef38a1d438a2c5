import java.io.*;
import java.nio.ByteBuffer;
import java.util.*;
import org.apache.avro.*;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.io.*;

/** Reads lines of schemas and of records in Confluent's framing, and prints the records. */
public class Decode {
  public static void main(String[] args) throws IOException {
    Map<Integer, Schema> byId = new HashMap<>();
    for (String line : new BufferedReader(new InputStreamReader(System.in, "UTF-8")).lines().toList()) {
      String[] parts = line.split("\t");
      if (parts[0].equals("schema")) {
        byId.put(Integer.valueOf(parts[1]), new Schema.Parser().parse(parts[2]));
        continue;
      }
      byte[] data = HexFormat.of().parseHex(parts[1]);
      BinaryDecoder decoder = DecoderFactory.get().binaryDecoder(data, 5, data.length - 5, null);
      System.out.println(new GenericDatumReader<>(byId.get(ByteBuffer.wrap(data).getInt(1))).read(null, decoder).toString());
      if (data[0] != 0 || !decoder.isEnd()) throw new IOException("bad framing");
    }
  }
}
