import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.reflect.InvocationTargetException;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.Locale;

/** Each line of input names a class and its arguments, between tabs. Its main gets a thread. */
public final class Host {
  public static void main(String[] none) throws IOException {
    // Other programs read the numbers that the tools print.
    Locale.setDefault(Locale.ROOT);
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    input.lines().forEach(line -> new Thread(() -> run(line.split("\t"))).start());
  }

  private static void run(String[] words) {
    try {
      Object arguments = Arrays.copyOfRange(words, 1, words.length);
      Class.forName(words[0]).getMethod("main", String[].class).invoke(null, arguments);
      System.out.println("HOST DONE");
    } catch (ReflectiveOperationException | LinkageError error) {
      Throwable cause = error instanceof InvocationTargetException ? error.getCause() : error;
      System.out.println("HOST FAILED: " + cause);
    }
  }
}
